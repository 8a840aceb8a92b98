"""Read samples from an .npz, whose arrays have a row for each."""

import math
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.data import values as data
from harness.data.columns import LABELS, label_column
from harness.data.samples import Sample, Samples, Wanted
from harness.matrix import limits
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError, one_line

_LARGEST_CONSTANT = 64  # elements


def read(spec: DataSpec, wanted: Wanted, scratch: Path) -> Samples:
    arrays, label = unpack(spec, scratch)
    if label and not spec.label and label in wanted.inputs and label.lower() in LABELS:
        label = None
    labels = arrays.pop(label) if label else None
    count = len(next(iter(arrays.values())))

    def row(number: int) -> Callable[[], tuple[Any, ...]]:
        return lambda: (
            {name: data.take(a, np.array([number]), 0)[0] for name, a in arrays.items()},
        )

    def stream() -> Iterator[Sample]:
        step = max(1, 2**22 // max(array[0].nbytes or 1 for array in arrays.values()))
        for start in range(0, count, step):
            numbers = np.arange(start, min(count, start + step))
            pieces = [data.take(array, numbers, 0) for array in arrays.values()]
            own = None if labels is None else data.take(labels, numbers, 0)
            for at, number in enumerate(numbers.tolist()):
                key = digests.of_bytes(*(piece[at].tobytes() for piece in pieces))
                value = None if own is None else own[at].copy()
                yield Sample(f"{spec.file.name}, row {number}", key, row(number), value)

    summary = f"the arrays are {', '.join(arrays)}" + (
        f", and the label is {label}" if label else ""
    )
    return Samples("arrays", labels is not None, stream(), summary)


def unpack(spec: DataSpec, scratch: Path) -> tuple[dict[str, Any], str | None]:
    """Unpack the arrays that have a row for each sample, and say which of them holds the labels."""
    arrays, constants = {}, constants_in(spec.file)
    with _opened(spec.file) as archive:
        for number, member in enumerate(archive.namelist()):
            if (name := member.removesuffix(".npy")) not in constants:
                with archive.open(member) as packed, (scratch / f"{number}.npy").open("wb") as file:
                    shutil.copyfileobj(packed, file)
                arrays[name] = np.load(file.name, mmap_mode="r")
    return arrays, label_column(spec, list(arrays)) if len(arrays) > 1 else None


def constants_in(path: Path) -> dict[str, Any]:
    """Check the headers, and return the small arrays that hold for every sample alike."""
    with _opened(path) as archive:
        shapes = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0
                    if first
                    else np.lib.format.read_array_header_2_0
                )
                shapes[member.removesuffix(".npy")] = read_header(file)[0]
    counts = {name: shape[0] if shape else 0 for name, shape in shapes.items()}
    rows = counts[max(shapes, key=lambda name: math.prod(shapes[name]))] if shapes else 0
    if rows > limits.DATA_ROWS:
        problem = f"{path.name} has {rows:,} rows, and the limit is {limits.DATA_ROWS:,} samples"
        raise InvalidError(problem, "data")
    others = [name for name, count in counts.items() if count != rows]
    if not rows or any(
        math.prod(shapes[n]) > _LARGEST_CONSTANT or n.lower() in LABELS for n in others
    ):
        problem = f"every array of {path.name} needs a row for each sample, and they have {counts}"
        raise InvalidError(problem, "data")
    with _opened(path), np.load(path) as stored:
        return {name: stored[name].tolist() for name in others}


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        problem = f"{path.name} does not hold plain arrays, as np.savez writes them"
        raise InvalidError(f"{problem}: {one_line(error)}", "data") from error
