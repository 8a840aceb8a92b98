"""Store preprocessed samples by shape, and choose the shapes that stand for them in timing."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from harness.protocol.tensors import Array
from harness.tasks import Part, Tensor

Sizes = tuple[tuple[str, int], ...]  # of a sample's named axes

_TIMED_SHAPES = 4


class PartWriter:
    """Appends each sample to the files of its shape, so that memory does not grow."""

    def __init__(self, folder: Path, stem: str, dtypes: dict[str, str]) -> None:
        self._folder, self._stem, self._dtypes = folder, stem, dtypes
        self._parts: dict[Sizes, Part] = {}
        self._texts: dict[Path, list[str]] = {}

    def add(self, sizes: Sizes, inputs: dict[str, Array], label: Any) -> None:
        """A label is an array, or for a custom metric any value of JSON."""
        if sizes not in self._parts:
            stem = f"{self._stem}-{len(self._parts)}"
            tensors = [
                Tensor(
                    name=n,
                    dtype=self._dtypes[n],
                    shape=[0, *a.shape],
                    file=Path(f"{stem}-{at}.bin"),
                )
                for at, (n, a) in enumerate(inputs.items())
            ]
            self._parts[sizes] = Part(dims=dict(sizes), inputs=tensors, labels=_labels(label, stem))
        part = self._parts[sizes]
        for tensor in part.inputs:
            self._append(tensor, inputs[tensor.name])
        if part.labels and part.labels.dtype == "string":
            part.labels.shape[0] += 1
            self._texts.setdefault(part.labels.file, []).append(json.dumps(label, default=str))
        elif part.labels:
            self._append(part.labels, label)

    def finish(self) -> list[Part]:
        for file, texts in self._texts.items():
            (self._folder / file).write_text(json.dumps(texts), encoding="ascii")
        return list(self._parts.values())

    def _append(self, tensor: Tensor, array: Array) -> None:
        if list(array.shape) != tensor.shape[1:]:
            raise ValueError(
                f"its {tensor.name} has the shape {list(array.shape)}, unlike those before it"
            )
        with (self._folder / tensor.file).open("ab") as file:
            file.write(array.tobytes())
        tensor.shape[0] += 1


def _labels(label: Any, stem: str) -> Tensor | None:
    if label is None:
        return None
    dtype, shape = (label.dtype.name, label.shape) if hasattr(label, "dtype") else ("string", ())
    return Tensor(name="label", dtype=dtype, shape=[0, *shape], file=Path(f"{stem}-labels.bin"))


def timed_shapes(counts: Counter[Sizes]) -> dict[Sizes, int]:
    """A few real shapes, each of the mean size of the samples that it stands for, and how many."""
    ordered = sorted(counts, key=_size)
    if len(ordered) <= _TIMED_SHAPES:
        return {sizes: counts[sizes] for sizes in ordered}
    before = np.cumsum([0, *(counts[sizes] for sizes in ordered)])
    bins: dict[int, list[Sizes]] = {}
    for sizes, count in zip(ordered, before.tolist(), strict=False):
        bins.setdefault(count * _TIMED_SHAPES // counts.total(), []).append(sizes)
    chosen = {}
    for members in bins.values():
        weights = [counts[sizes] for sizes in members]
        distances = np.abs(
            [*map(_size, members)] - np.average([*map(_size, members)], weights=weights)
        )
        chosen[members[distances.argmin()]] = sum(weights)
    # An axis that no timed shape varies is fixed on compiling, and the rest could not be scored.
    for place, (_, size) in enumerate(next(iter(chosen))):
        if all(sizes[place][1] == size for sizes in chosen):
            other = next((s for s, _ in counts.most_common() if s[place][1] != size), None)
            chosen |= {other: counts[other]} if other else {}
    return chosen


def _size(sizes: Sizes) -> int:
    return math.prod(size for _, size in sizes)
