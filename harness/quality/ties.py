"""Compare top-k and sort indices by the scores they select, since ties may break either way."""

import math
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.protocol.tensors import Array
from harness.tensors import Ranking, Tensor


class Selection(NamedTuple):
    """One top-k or sort that a run of the model made."""

    scores: Array
    indices: Array
    axis: int
    ordered: bool


class BadIndicesError(Exception):
    """The indices are invalid whatever the scores are."""


def rankings(selections: list[Selection], outputs: list[Tensor], folder: Path) -> list[Ranking]:
    """Match selections to the outputs that hold their indices. Scores are saved in `folder`."""
    matches = []
    for position, output in enumerate(outputs):
        for scores, indices, axis, ordered in selections:
            if "int" not in output.dtype or not indices.ndim or not indices.size:
                continue
            # A model may return only the first few of a sort's indices.
            count = math.prod(output.shape) * indices.shape[axis] // indices.size
            indices = indices.take(np.arange(min(count, indices.shape[axis])), axis)
            if count and _has_values(output, indices):
                values = np.take_along_axis(scores, indices, axis)
                with_values = [n for n, other in enumerate(outputs) if _has_values(other, values)]
                ranking = Ranking(
                    indices=position,
                    unordered=[] if ordered else sorted({position, *with_values}),
                    scores=_write("scores", scores, folder),
                    shape=list(indices.shape),
                    axis=axis,
                )
                matches.append(ranking)
                break
    return matches


def _has_values(output: Tensor, array: Array) -> bool:
    fits = math.prod(output.shape) == array.size and output.dtype != "string"
    return fits and np.array_equal(_read(output).ravel(), array.ravel())


def by_score(outputs: list[Tensor], ranking: Ranking, folder: Path) -> list[Tensor]:
    """Replace indices with the scores they select, so that all correct answers are equal."""
    positions, axis = {ranking.indices, *ranking.unordered}, ranking.axis
    size = math.prod(ranking.shape)
    if any(math.prod(outputs[position].shape) != size for position in positions):
        raise BadIndicesError("has another shape than the reference")
    arrays = {position: _read(outputs[position]).reshape(ranking.shape) for position in positions}
    indices, scores = arrays[ranking.indices].astype(np.int64), _read(ranking.scores)
    if indices.min() < 0 or indices.max() >= scores.shape[axis]:
        raise BadIndicesError("holds an index that is out of range")
    if (np.diff(np.sort(indices, axis), axis=axis) == 0).any():
        raise BadIndicesError("selects an entry twice")
    arrays[ranking.indices] = np.take_along_axis(scores, indices, axis)
    changed = list(outputs)
    for position, array in arrays.items():
        array = np.sort(array, axis) if ranking.unordered else array
        # The extra axis stops them being treated as class scores.
        changed[position] = _write(outputs[position].name, array.reshape(1, 1, -1), folder)
    return changed


def _read(tensor: Tensor) -> Array:
    return np.memmap(tensor.file, tensor.dtype, "r").reshape(tensor.shape)


def _write(name: str, array: Array, folder: Path) -> Tensor:
    file = folder / f"{uuid.uuid4().hex}.bin"
    array.tofile(file)
    return Tensor(name=name, dtype=array.dtype.name, shape=list(array.shape), file=file)
