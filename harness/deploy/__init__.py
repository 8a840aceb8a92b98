"""The folder that `pick --out` writes."""
