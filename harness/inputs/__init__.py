"""From generated values and the user's arrays and images to tensors. The exporter runs these."""
