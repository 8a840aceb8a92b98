"""From a name or a factory in the matrix to a model. The exporter runs these."""
