"""This machine: its parts, its limits, and what else it is doing."""
