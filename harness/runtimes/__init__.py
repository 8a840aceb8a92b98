"""A folder a runtime. Each registers through an entry point, as a plug-in does."""
