"""Jobs, events and backends, as both sides see them. It needs only the standard library."""
