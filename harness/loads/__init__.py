"""Each folder here defines a load, which decides when the requests of a trial start."""
