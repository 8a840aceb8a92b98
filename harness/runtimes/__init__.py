"""Runtimes, one folder each. They register through entry points, as plug-ins do."""
