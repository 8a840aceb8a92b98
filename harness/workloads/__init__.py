"""A folder for each workload, which says what one request is."""
