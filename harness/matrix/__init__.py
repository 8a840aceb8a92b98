"""Read and validate a matrix, and expand it into cells."""
