"""How a converter judges its own work: on a few of its calibration batches."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from harness.protocol.runtime import Calibration
from harness.protocol.tensors import Array, Inputs

_MOST_BATCHES = 8  # each is run once for every layer


def judged_batches(calibration: Calibration) -> list[Inputs]:
    """Spread over all of them, since they may come in order of size."""
    return list(islice(calibration, 0, None, math.ceil(len(calibration) / _MOST_BATCHES)))


def relative_error(batches: Iterable[tuple[Sequence[Array], Sequence[Array]]]) -> float:
    """The relative L2 error of the worst numeric output, from pairs of found and right outputs."""
    sums: dict[int, Array] = {}
    for found, right in batches:
        for number, (ours, theirs) in enumerate(zip(found, right, strict=True)):
            if getattr(theirs, "dtype", np.dtype(object)).kind not in "fiub":
                continue
            if ours.shape != theirs.shape:
                return 1
            exact = theirs.astype(np.float64)
            squares = np.array([np.square(ours - exact).sum(), np.square(exact).sum()])
            sums[number] = sums.get(number, 0) + squares
    errors = [math.sqrt(wrong / max(size, 1e-30)) for wrong, size in sums.values()]
    return float(np.nan_to_num(errors, nan=1, posinf=1).max(initial=0))
