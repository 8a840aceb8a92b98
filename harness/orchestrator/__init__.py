"""Probe, prepare, measure and record, for every command that times. It imports no runtime."""
