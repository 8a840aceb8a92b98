"""Student's t and the studentized range, by quadrature: importing SciPy takes about a second."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

_RANGES = np.linspace(0, 12, 1201)


def student(alpha: float, df: float) -> float:
    """The value that |t| exceeds with probability `alpha`."""
    return tukey(alpha, 2, df)


@cache
def tukey(alpha: float, means: int, df: float) -> float:
    """The value that the largest |t| among all pairs of `means` means exceeds with that chance."""
    # The estimated deviation over the true one, on a grid that is even in its logarithm.
    width = 1 / math.sqrt(2 * df)
    logs = np.linspace(-6 * width - 16 / df, 6 * width, 500)
    scales = np.exp(logs)
    weights = np.exp(df * (logs - (scales**2 - 1) / 2))
    weights /= weights.sum()
    low, high = 1e-2, 1e6
    for _ in range(24):
        middle = math.sqrt(low * high)
        if weights @ np.interp(middle * scales, _RANGES, _range_exceeds(means)) > alpha:
            low = middle
        else:
            high = middle
    return high / math.sqrt(2)


@cache
def _range_exceeds(means: int) -> NDArray[np.float64]:
    """The chance that the range of so many standard normal values exceeds each of _RANGES."""
    step, every = _RANGES[1], 10
    points = np.arange(-800, 800 + len(_RANGES)) * step
    below = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])
    lowest = np.arange(0, 1600, every)  # the index of the smallest value
    others_within = below[lowest + np.arange(len(_RANGES))[:, None]] - below[lowest]
    density = np.exp(-(points[lowest] ** 2) / 2) / math.sqrt(2 * math.pi)
    within = (others_within ** (means - 1) * density).sum(axis=1)
    exceeds: NDArray[np.float64] = 1 - means * within * step * every
    return exceeds
