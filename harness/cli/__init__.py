"""A module a command, and no logic."""
