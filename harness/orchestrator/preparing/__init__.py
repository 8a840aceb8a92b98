"""From a model entry to a column that is ready to measure."""
