"""Whether a cell's outputs are right, how it scores on real data, and the verdict on both."""
