"""Describe tensors on disk, and the batches and samples that are made of them."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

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


def as_bytes(file: Path) -> Tensor:
    """Describe any file as a tensor, so that it is cached and sent to a fleet as tensors are."""
    return Tensor(name=file.name, dtype="uint8", shape=[-1], file=file)


def write_value(file: BinaryIO, value: Any) -> int:
    """Append an array, a tuple of arrays, or any value of JSON, and return where it starts."""
    start, is_array = file.tell(), isinstance(value, np.ndarray)
    if isinstance(value, tuple) and value and isinstance(value[0], np.ndarray):
        file.write(json.dumps(["tuple", len(value)]).encode() + b"\n")
        for item in value:
            write_value(file, item)
        return start
    header = [value.dtype.str, value.shape] if is_array else [None, value]
    file.write(
        json.dumps(header, default=str).encode() + b"\n" + (value.tobytes() if is_array else b"")
    )
    return start


@contextmanager
def reading_values(path: Path) -> Iterator[Callable[[int], Any]]:
    """Give the function that reads what `write_value` wrote at a place."""
    with path.open("rb") as file:

        def read(start: int) -> Any:
            file.seek(start)
            dtype, value = json.loads(file.readline())
            if dtype is None:
                return value
            if dtype == "tuple":
                return tuple(read(file.tell()) for _ in range(value))
            size = math.prod(value) * np.dtype(dtype).itemsize
            return np.frombuffer(file.read(size), dtype).reshape(value)

        yield read


class Part(DataModel):
    """Preprocessed rows of one shape. The first axis of each tensor counts them."""

    dims: dict[str, int]
    inputs: list[Tensor]
    contexts: list[int] = []  # where the split's `values` hold what a task must know of each row

    @property
    def count(self) -> int:
        return self.inputs[0].shape[0]


RowNumber = tuple[int, int]  # of a part, and of a row in it


class StoredSample(DataModel):
    place: str  # where it stands in the user's data
    rows: list[RowNumber]
    label: int  # where the split's `values` hold it
    frequency: float = 0  # how many of the user's rows it stands for, in proportion


class Split(DataModel):
    """The distinct samples of a model's data that serve one purpose."""

    parts: list[Part] = []
    samples: list[StoredSample] = []
    corpus: list[RowNumber] = []  # rows that belong to no sample, and that each of them searches
    values: Tensor | None = None
    labelled: bool = False
    rows: int = 0  # of the user's, with their repeats
    distinct: int = 0  # inputs
    identity: str = ""
    usage: str = ""  # how many samples it has, in words
    notes: list[str] = []

    def within(self, folder: Path) -> "Split":
        parts = [
            p.replace(inputs=[tensor.within(folder) for tensor in p.inputs]) for p in self.parts
        ]
        return self.replace(parts=parts, values=self.values and self.values.within(folder))

    def labels(self) -> Iterator[Any]:
        assert self.values
        with reading_values(self.values.file) as read:
            yield from (read(sample.label) for sample in self.samples)


class Answers(DataModel):
    """What a task has decoded from the outputs of each row of a split."""

    values: Tensor
    starts: list[list[int]]  # by part and row
