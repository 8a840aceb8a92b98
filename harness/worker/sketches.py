"""Reduce a run's outputs to a few numbers, by which a deployment can recognise them."""

import zlib
from typing import Any

import numpy as np

from harness.protocol.containers import leaves

Sketch = list[list[float]]  # some evenly spread values of each output

SKETCHED_TOKENS = 8  # of a generation
_MOST_OUTPUTS, _MOST_VALUES = 4, 32


def sketch(outputs: list[Any]) -> Sketch:
    return [_some_values(np.ravel(output)) for output in as_arrays(outputs)[:_MOST_OUTPUTS]]


def as_arrays(outputs: list[Any]) -> list[Any]:
    """Flatten sequences of outputs, and make a classifier's list of {label: score} one array."""
    return [np.asarray(value) for _, value in leaves([*map(maps_as_rows, outputs)])]


def maps_as_rows(output: Any) -> Any:
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([[scores[label] for label in sorted(scores)] for scores in output])
    return output


def _some_values(values: Any) -> list[float]:
    if values.size > _MOST_VALUES:  # a regular stride might meet only one channel
        values = values[(np.arange(_MOST_VALUES) * 0.6180339887 % 1 * values.size).astype(int)]
    if values.dtype.kind in "OUS":
        return [float(zlib.crc32(str(value).encode())) for value in values]
    finite = np.nan_to_num(np.real(values).astype(np.float64), posinf=0, neginf=0)
    return [float(f"{value:.6g}") for value in finite]
