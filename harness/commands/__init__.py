"""Implement the commands. Those that measure do so through a session."""
