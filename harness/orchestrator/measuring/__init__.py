"""Rounds, interleaving and trials, and judging what a trial gave."""
