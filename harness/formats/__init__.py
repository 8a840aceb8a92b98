"""A folder a model format: how to describe such a file, and how to export to it."""
