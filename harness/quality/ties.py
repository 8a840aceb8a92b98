"""Judge the indices of a top-k or a sort by the scores that they select, as ties go either way."""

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
    """No scores would make these indices right."""


def rankings(selections: list[Selection], outputs: list[Tensor], folder: Path) -> list[Ranking]:
    """The selections whose indices are among the outputs. Their scores go into `folder`."""

    found = []
    for place, output in enumerate(outputs):
        for scores, every, axis, ordered in selections:
            # A model may return only the first of a sort's indices.
            size = math.prod(output.shape)
            count = size * every.shape[axis] // every.size if every.ndim and every.size else 0
            indices = every.take(range(min(count, every.shape[axis])), axis) if count else None
            if "int" in output.dtype and indices is not None and _holds(output, indices):
                values = np.take_along_axis(scores, indices, axis)
                beside = [at for at, each in enumerate(outputs) if _holds(each, values)]
                ranking = Ranking(
                    indices=place,
                    unordered=[] if ordered else sorted({place, *beside}),
                    scores=_written("scores", scores, folder),
                    shape=list(indices.shape),
                    axis=axis,
                )
                found.append(ranking)
                break
    return found


def _holds(output: Tensor, array: Array) -> bool:
    fits = math.prod(output.shape) == array.size and output.dtype != "string"
    return fits and np.array_equal(_read(output).ravel(), array.ravel())


def by_score(outputs: list[Tensor], ranking: Ranking, folder: Path) -> list[Tensor]:
    """The outputs in a form that every right answer shares."""
    places, axis = {ranking.indices, *ranking.unordered}, ranking.axis
    if any(math.prod(outputs[place].shape) != math.prod(ranking.shape) for place in places):
        raise BadIndicesError("has another shape than the reference")
    arrays = {place: _read(outputs[place]).reshape(ranking.shape) for place in places}
    indices, scores = arrays[ranking.indices].astype(np.int64), _read(ranking.scores)
    if indices.min() < 0 or indices.max() >= scores.shape[axis]:
        raise BadIndicesError("holds an index that is out of range")
    if (np.diff(np.sort(indices, axis), axis=axis) == 0).any():
        raise BadIndicesError("selects an entry twice")
    arrays[ranking.indices] = np.take_along_axis(scores, indices, axis)
    changed = list(outputs)
    for place, array in arrays.items():
        array = np.sort(array, axis) if ranking.unordered else array
        # With an axis more, so that they are not taken for the scores of classes.
        changed[place] = _written(outputs[place].name, array.reshape(1, 1, -1), folder)
    return changed


def _read(tensor: Tensor) -> Array:
    return np.memmap(tensor.file, tensor.dtype, "r").reshape(tensor.shape)


def _written(name: str, array: Array, folder: Path) -> Tensor:
    file = folder / f"{uuid.uuid4().hex}.bin"
    array.tofile(file)
    return Tensor(name=name, dtype=array.dtype.name, shape=list(array.shape), file=file)
