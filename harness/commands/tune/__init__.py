"""`harness tune`: search the ways to run a model, and confirm the best in fresh trials."""
