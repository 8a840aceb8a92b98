"""A model's inputs: as the model declares them, and once the matrix has sized their axes."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from harness.matrix.models import InputSpec

Axis = int | str | None  # fixed, free and named, or free and unnamed


class StoredRows(BaseModel):
    """One input's values for some preprocessed samples of one shape, as raw numbers in a file."""

    dims: dict[str, int]  # the sizes that set those samples apart
    shape: list[int]  # the first axis counts them
    file: Path


class DeclaredInput(BaseModel):
    """An input as the model declares it. A PyTorch model declares what the matrix says."""

    name: str
    dtype: str
    shape: list[Axis] | None  # None where even the rank is unknown
    fill: Literal["uniform", "normal", "ones", "zeros", "length"] = "uniform"
    length: Axis = None  # the axis whose length it holds, where that is known
    index_bound: int | None = None  # the rows of the smallest table that it looks up
    text: list[int] = []  # tokens that prompts are cut from
    file_shape: list[int] | None = None  # of its `file`, or of a `value` that is a list
    row_axis: int | None = None  # set where its data has several rows to take batches from
    supplied: int = 0  # how many rows its data has
    rows: list[int] = []  # the model's sample of them, ordered by content
    image_sizes: list[tuple[int, int]] = []  # the height and width of each of those
    images_digest: str | None = None
    layout: Literal["nchw", "nhwc"] | None = None  # set where it has `images`
    origin: str | None = None  # in words, where the model's `data` supplies it
    timed: list[StoredRows] = []  # from the model's `data`, for each shape that is timed
    calibration: list[StoredRows] = []  # from it too, and never scored


class Input(BaseModel):
    """An input with every axis resolved: a size, or a name that a group of dims sizes."""

    declared: DeclaredInput
    spec: InputSpec
    axes: list[int | str]

    def shape(self, dims: dict[str, int]) -> list[int]:
        return [dims[axis] if isinstance(axis, str) else axis for axis in self.axes]
