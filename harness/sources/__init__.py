"""Model sources, which turn a name or a factory into a model. They run in the exporter."""
