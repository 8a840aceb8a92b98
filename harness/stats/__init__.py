"""Compute intervals, comparisons and the stopping rule from the times of trials."""
