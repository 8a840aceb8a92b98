"""Set limits on a matrix, far above real use. docs/matrix.md lists them."""

FILE_BYTES = 2 * 2**20
NESTING = 32
VALUES = 200_000  # after aliases are expanded
CELLS = 50_000
RUNS = 1_000_000
TRIALS = 1_000
TENSOR_ELEMENTS = 2**36
RANK = 16
CHECKED_ROWS = 1_000  # of a model's own data
CHECKED_BYTES = 512 * 2**20  # of those rows' inputs, and again of their outputs
DATA_ROWS = 5_000_000  # of a model's `data`
TABLE_BYTES = 4 * 2**30
JSON_BYTES = 512 * 2**20  # of a file that is one JSON value, which is read whole
SCORED_SAMPLES = 100_000
RATES = 0.01, 1_000_000  # requests a second
