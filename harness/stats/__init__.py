"""Intervals, comparisons and the stopping rule, for the times of trials."""
