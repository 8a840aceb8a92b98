"""Say which requests meet the limits on their tokens, for the goodput and for `rate: max`."""

import numpy as np

from harness.protocol.tensors import Array


def within_limits(
    whole: Array, first: Array, steps: Array, max_ttft: float | None, max_tpot: float | None
) -> Array:
    """All times are in milliseconds, and count from when a request was due."""
    further = (whole - first) / np.maximum(1, steps - 1)
    met: Array = (first <= (max_ttft or np.inf)) & (further <= (max_tpot or np.inf))
    return met
