"""Describe tensors on disk, and the batches and samples that are made of them."""

import math
from pathlib import Path

import numpy as np

from harness.datamodel import DataModel
from harness.protocol.tensors import Array
from harness.worker import tensors


class Tensor(DataModel):
    """Describes a tensor's file, whose format worker/tensors.py defines."""

    name: str
    dtype: str
    shape: list[int]
    file: Path

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def within(self, folder: Path) -> "Tensor":
        """Return it with its file, which is relative to that folder, made absolute."""
        return Tensor(name=self.name, dtype=self.dtype, shape=self.shape, file=folder / self.file)

    def read(self) -> Array:
        return tensors.read(self.model_dump())

    def rows(self, start: int, count: int) -> Array:
        """Read a slice of the first axis. The file may hold more rows than `shape` says."""
        if self.dtype == "string":
            return tensors.read(self.model_dump() | {"shape": [-1]})[start : start + count]
        dtype = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)
        offset = start * self.row_size * dtype.itemsize
        values = np.fromfile(self.file, dtype, count * self.row_size, offset=offset)
        return values.reshape(count, *self.shape[1:])


class Ranking(DataModel):
    """Marks an output that holds the indices of a top-k or a sort: see quality/ties.py."""

    indices: int  # its position among the outputs
    unordered: list[int]  # the outputs whose order the model leaves open
    scores: Tensor  # that the indices select from
    shape: list[int]  # of the indices
    axis: int


class Batch(DataModel):
    """Holds the inputs of one run, and the outputs that they should give."""

    inputs: list[Tensor]
    rows: list[int] = []  # which of the user's rows it holds
    reference: list[Tensor] = []
    rankings: list[Ranking] = []


class Part(DataModel):
    """Holds distinct, preprocessed samples of one shape, along the first axis of each tensor."""

    dims: dict[str, int]
    inputs: list[Tensor]
    labels: Tensor | None = None
    places: list[str] = []  # where each stands in the user's data
    frequencies: list[float] = []  # how many of the user's rows each stands for, in proportion

    @property
    def count(self) -> int:
        return self.inputs[0].shape[0]


class Split(DataModel):
    """Holds the samples of a model's data that serve one purpose."""

    parts: list[Part] = []
    rows: int = 0  # with their repeats
    distinct: int = 0  # inputs
    identity: str = ""
    notes: list[str] = []

    def within(self, folder: Path) -> "Split":
        placed = self.model_copy(deep=True)
        for part in placed.parts:
            part.inputs = [tensor.within(folder) for tensor in part.inputs]
            part.labels = part.labels and part.labels.within(folder)
        return placed
