"""Judge top-k's indices by the values that they select: a tie may go either way."""

import tempfile
from pathlib import Path

import numpy as np

from harness.orchestrator.work import Group, TopK
from harness.tasks import Tensor


def by_value(
    top_k: TopK, outputs: list[list[Tensor]], groups: list[Group], scratch: Path
) -> list[list[Tensor]]:
    """Each group's outputs in a form that every right answer shares."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return [
        _comparable(top_k, tensors, group.inputs[0], folder / str(number))
        for number, (tensors, group) in enumerate(zip(outputs, groups, strict=True))
    ]


def _comparable(top_k: TopK, outputs: list[Tensor], given: Tensor, stem: Path) -> list[Tensor]:
    if len(outputs) != 2 or any(len(each.shape) != len(given.shape) for each in outputs):
        return outputs  # the ordinary check says what is wrong
    values, indices = (np.fromfile(t.file, t.dtype).reshape(t.shape) for t in outputs)
    stored = "uint16" if given.dtype == "bfloat16" else given.dtype
    source = np.memmap(given.file, stored, "r", shape=tuple(given.shape))
    repeats = (np.diff(np.sort(indices, top_k.axis), axis=top_k.axis) == 0).any()
    if repeats or (indices < 0).any() or (indices >= given.shape[top_k.axis]).any():
        selected = np.full(indices.shape, np.nan)  # which no tolerance lets through
    else:
        selected = np.take_along_axis(source, indices, top_k.axis)
        if given.dtype == "bfloat16":
            selected = (selected.astype(np.uint32) << 16).view(np.float32)
    written = []
    for number, (tensor, array) in enumerate(zip(outputs, (values, selected), strict=True)):
        file = stem.with_suffix(f".{number}")
        (array if top_k.sorted else np.sort(array, top_k.axis)).tofile(file)
        written.append(tensor.model_copy(update={"file": file, "dtype": array.dtype.name}))
    return written
