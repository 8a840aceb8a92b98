"""Measure on a Dask cluster."""
