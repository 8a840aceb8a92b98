"""The session that every command uses to probe, plan, race and record."""
