"""Compare a trial's outputs with the reference, a piece at a time: outputs can be huge."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.results.records import Check
from harness.tasks import Tensor

_PIECE = 2**18  # elements
_NOT_SCORES = re.compile(r"embed|hidden|pool|feature", re.IGNORECASE)


@dataclass(frozen=True)
class _Comparison:
    error: float | None = None
    cosine: float | None = None
    mismatch: str | None = None
    unchecked: str | None = None


def check_outputs(
    outputs: list[list[Tensor]], references: list[list[Tensor]], tolerance: float, exact: bool
) -> Check:
    """Outputs pair up by position. Unless `exact`, a share of integers may differ too."""
    compared: list[_Comparison] = []
    unchecked, agreements = None, []
    for found, expected in zip(outputs, references, strict=True):
        if len(found) != len(expected):
            counts = f"{len(found)} outputs where the reference has {len(expected)}"
            return Check(tolerance=tolerance, mismatch=counts)
        group = [_compare(*pair, tolerance, exact) for pair in zip(found, expected, strict=True)]
        reasons = [each.unchecked for each in group if each.unchecked]
        # One constant output, such as a count, does not spoil the others. A NaN spoils them all.
        spoiling = reasons if len(reasons) == len(group) else [r for r in reasons if "NaN" in r]
        unchecked = unchecked or next(iter(spoiling), None if group else "there is no output")
        if group and group[0].cosine is not None and _are_class_scores(expected[0]):
            agreements.append(_top1_agreement(found[0], expected[0]))
        compared += group
    errors = [each.error for each in compared if each.error is not None]
    cosines = [each.cosine for each in compared if each.cosine is not None]
    mismatch = next((each.mismatch for each in compared if each.mismatch), None)
    if unchecked and not mismatch:
        return Check(tolerance=tolerance, unchecked=unchecked)
    # Beside a NaN or a wrong shape, the error of the other outputs would mislead.
    measurable = all(each.error is not None for each in compared if each.mismatch)
    return Check(
        error=max(errors) if errors and measurable else None,
        cosine=min(cosines) if cosines and measurable else None,
        top1_agreement=min(agreements, default=None),
        tolerance=tolerance,
        mismatch=mismatch,
    )


def _compare(found: Tensor, expected: Tensor, tolerance: float, exact: bool) -> _Comparison:
    name = f"output {expected.name}"
    if found.shape != expected.shape:
        return _Comparison(mismatch=f"{name} has shape {found.shape}, not {expected.shape}")
    size = math.prod(expected.shape)
    if size == 0:
        return _Comparison(unchecked=f"the reference's {name} is empty")
    if "string" in (found.dtype, expected.dtype):
        same = _strings(found) == _strings(expected)
        return _Comparison(error=0.0) if same else _Comparison(mismatch=f"{name} has other strings")

    sums, differing, low, high = np.zeros(4), 0, math.inf, -math.inf
    finite = True
    for ours, theirs in zip(_pieces(found), _pieces(expected), strict=True):
        if not np.isfinite(theirs).all():
            return _Comparison(unchecked=f"the reference's {name} holds NaN or infinity")
        finite = finite and bool(np.isfinite(ours).all())
        differing += int(np.count_nonzero(ours != theirs))
        low, high = min(low, theirs.min()), max(high, theirs.max())
        if finite:
            a, b = ours.astype(np.float64), theirs.astype(np.float64)
            sums += [np.sum(product) for product in ((a - b) ** 2, a * a, b * b, a * b)]
    if not finite:
        return _Comparison(mismatch=f"{name} holds NaN or infinity, and the reference does not")

    distance, our_norm, their_norm = np.sqrt(sums[:3])
    error = float(distance / their_norm) if their_norm else None
    cosine = (
        float(np.clip(sums[3] / (our_norm * their_norm), -1, 1)) if our_norm * their_norm else None
    )
    mismatch = None
    if not expected.dtype.startswith(("float", "complex")):
        error, cosine = differing / size, None
        if differing and (exact or error > tolerance):
            mismatch = f"{name} differs in {differing:,} of {size:,} integers"
    elif error is not None and error > tolerance:
        mismatch = (
            f"{name} has a relative error of {error:.2g}, above the tolerance of {tolerance:g}"
        )
    elif error is None and distance / math.sqrt(size) > tolerance:
        mismatch = f"{name} is not zero, and the reference is"
    if not mismatch and low == high and (size > 1 or low == 0):
        return _Comparison(unchecked=f"the reference's {name} is constant")
    return _Comparison(error, cosine, mismatch)


def _strings(tensor: Tensor) -> object:
    return json.loads(tensor.file.read_bytes()) if tensor.dtype == "string" else None


def _pieces(tensor: Tensor, count: int = _PIECE) -> Iterator[NDArray[Any]]:
    with tensor.file.open("rb") as file:
        while (piece := np.fromfile(file, tensor.dtype, count)).size:
            yield piece.view(piece.real.dtype) if np.iscomplexobj(piece) else piece


def _are_class_scores(tensor: Tensor) -> bool:
    rows_of_scores = len(tensor.shape) == 2 and 2 <= tensor.shape[1] <= _PIECE
    return rows_of_scores and "float" in tensor.dtype and not _NOT_SCORES.search(tensor.name)


def _top1_agreement(found: Tensor, expected: Tensor) -> float:
    rows, classes = expected.shape
    count = _PIECE // classes * classes
    agreeing = sum(
        np.count_nonzero(a.reshape(-1, classes).argmax(1) == b.reshape(-1, classes).argmax(1))
        for a, b in zip(_pieces(found, count), _pieces(expected, count), strict=True)
    )
    return int(agreeing) / rows
