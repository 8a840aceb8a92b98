"""A folder for each load, which decides when the requests of a trial start."""
