"""Implement `harness tune`: search the ways to run a model, and confirm the best afresh."""
