"""Probe, plan, race and record, for every command that measures."""
