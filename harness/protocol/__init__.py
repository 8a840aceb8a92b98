"""Define the jobs, events and backends that both sides share, using only the standard library."""
