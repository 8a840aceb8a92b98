"""Starting, commanding and containing child processes."""
