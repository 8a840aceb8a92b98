"""Turn the entry of a model into a column that is ready to measure."""
