"""Everything that people read: the grid, CSV, HTML, recommendations and comparisons."""
