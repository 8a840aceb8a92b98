"""Judge top-k's indices by the values that they select: a tie may go either way."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from pydantic import BaseModel

from harness.tasks import Tensor


class _Group(Protocol):
    inputs: list[Tensor]


class TopK(BaseModel):
    axis: int
    sorted: bool

    def by_value(
        self, outputs: list[list[Tensor]], groups: Sequence[_Group], scratch: Path
    ) -> list[list[Tensor]]:
        """Each group's outputs in a form that every right answer shares."""
        folder = Path(tempfile.mkdtemp(dir=scratch))
        return [
            self._comparable(tensors, group.inputs[0], folder / str(number))
            for number, (tensors, group) in enumerate(zip(outputs, groups, strict=True))
        ]

    def _comparable(self, outputs: list[Tensor], given: Tensor, stem: Path) -> list[Tensor]:
        if len(outputs) != 2 or any(len(each.shape) != len(given.shape) for each in outputs):
            return outputs  # the ordinary check says what is wrong
        values, indices = (np.fromfile(t.file, t.dtype).reshape(t.shape) for t in outputs)
        stored = "uint16" if given.dtype == "bfloat16" else given.dtype
        source = np.memmap(given.file, stored, "r", shape=tuple(given.shape))
        repeats = (np.diff(np.sort(indices, self.axis), axis=self.axis) == 0).any()
        if repeats or (indices < 0).any() or (indices >= given.shape[self.axis]).any():
            selected = np.full(indices.shape, np.nan)  # which no tolerance lets through
        else:
            selected = np.take_along_axis(source, indices, self.axis)
            if given.dtype == "bfloat16":
                selected = (selected.astype(np.uint32) << 16).view(np.float32)
        written = []
        for number, (tensor, array) in enumerate(zip(outputs, (values, selected), strict=True)):
            file = stem.with_suffix(f".{number}")
            (array if self.sorted else np.sort(array, self.axis)).tofile(file)
            written.append(tensor.model_copy(update={"file": file, "dtype": array.dtype.name}))
        return written
