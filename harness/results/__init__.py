"""Define the records, the journal that stores them, and the statistics computed on reading."""
