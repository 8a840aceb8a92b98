"""What starts a target's processes: environments, native hosts and their toolchains."""
