"""Represent per-operator profiles in a form that all runtimes share."""
