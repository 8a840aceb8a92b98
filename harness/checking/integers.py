"""The error of an output of labels, indices or pixels, which rounding alone may change."""

import math

import numpy as np

from harness.checking.floats import Finding
from harness.protocol.tensors import Array

_LARGEST_LABEL = 2**24  # a larger number that differs was computed wrongly, and did not flip
_FEWEST_LEVELS = 64  # that a picture or a sound spans


class IntegerTally:
    def __init__(self, dtype: str, rank: int) -> None:
        self._narrow, self._rank = np.dtype(dtype).itemsize <= 2, rank
        self._size = self._differing = self._large = 0
        self._low, self._high = math.inf, -math.inf
        self._squares = self._excess = 0.0

    def add(self, found: Array, expected: Array) -> None:
        differs, wanted = found != expected, expected.astype(np.float64)
        f, r = found[differs].astype(np.float64), wanted[differs]
        self._size += expected.size
        self._differing += f.size
        self._large += int(np.sum(~(np.maximum(np.abs(f), np.abs(r)) < _LARGEST_LABEL)))
        self._low, self._high = min(self._low, wanted.min()), max(self._high, wanted.max())
        self._squares += np.sum(wanted**2)
        self._excess += np.sum((np.abs(f - r) - 1).clip(0) ** 2)

    def finding(self, tolerance: float, exact: bool) -> Finding:
        """The share that differs or, for pixels, the L2 error beyond one level if that is less."""
        error = self._differing / self._size
        if self._are_pixels():
            error = min(error, math.sqrt(self._excess / self._squares))
        if error > tolerance or (exact and self._large):
            counts = f"{self._differing:,} of {self._size:,}"
            return Finding(error, mismatch=f"differs in {counts} integers")
        return Finding(error)

    def _are_pixels(self) -> bool:
        fit_a_byte = self._rank >= 3 and self._low >= 0 and self._high <= 255
        return self._high - self._low >= _FEWEST_LEVELS and (self._narrow or fit_a_byte)
