"""Parse the command line. The logic of each command lives elsewhere."""
