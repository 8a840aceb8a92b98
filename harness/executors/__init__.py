"""Where cells are measured: on this machine, or on a fleet."""
