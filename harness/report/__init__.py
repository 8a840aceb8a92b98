"""Write what people read: the grid, CSV, HTML, recommendations and comparisons."""
