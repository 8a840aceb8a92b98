"""From generated values and the user's own files to input tensors. The exporter runs these."""
