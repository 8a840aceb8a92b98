"""Measure cells on this machine, or on a fleet."""
