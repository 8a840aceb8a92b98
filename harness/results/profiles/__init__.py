"""Where the time goes: the runtimes' profiles in shared terms. Imports no runtime."""
