"""Per-operator profiles, in a form that all runtimes share."""
