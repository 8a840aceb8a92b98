"""Judge outputs against a reference: those of a trial, and those of an export."""
