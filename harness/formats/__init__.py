"""Model formats, one folder each: how to describe a file and how to export to it."""
