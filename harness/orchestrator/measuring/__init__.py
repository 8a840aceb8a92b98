"""Rounds, turns and trials, and judging what a trial gave."""
