"""What each command does. Those that measure use a session for it."""
