"""Store preprocessed samples by shape, and choose the shapes that stand for them in timing."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.sampling import Choice
from harness.digests import digest
from harness.protocol.tensors import Array
from harness.tensors import Part, Split, Tensor

Sizes = tuple[tuple[str, int], ...]  # of a sample's named axes

_TIMED_SHAPES = 4


class StoredSample(NamedTuple):
    rank: int  # in the order in which samples are chosen
    sizes: Sizes
    row: int  # in its part, which its copies share
    place: str
    inputs: str  # their digest
    identity: str  # that of its source and its label


class PartWriter:
    """Appends each sample to the files of its shape, so that memory does not grow."""

    def __init__(self, folder: Path, stem: str, dtypes: dict[str, str]) -> None:
        self._folder, self._stem, self._dtypes = folder, stem, dtypes
        self._parts: dict[Sizes, Part] = {}
        self._texts: dict[Path, list[str]] = {}
        self._rows: dict[object, int] = {}
        self.samples: list[StoredSample] = []

    def add(self, sizes: Sizes, inputs: dict[str, Array], label: Any, key: object) -> int:
        """Return the sample's row in its part. Samples with the same `key` are stored once.

        A label is an array, or for a custom metric any value of JSON.
        """
        if key in self._rows:
            return self._rows[key]
        if sizes not in self._parts:
            stem = f"{self._stem}-{len(self._parts)}"
            tensors = [
                Tensor(
                    name=name,
                    dtype=self._dtypes[name],
                    shape=[0, *array.shape],
                    file=Path(f"{stem}-{number}.bin"),
                )
                for number, (name, array) in enumerate(inputs.items())
            ]
            self._parts[sizes] = Part(dims=dict(sizes), inputs=tensors, labels=_labels(label, stem))
        part = self._parts[sizes]
        self._rows[key] = part.count
        for tensor in part.inputs:
            self._append(tensor, inputs[tensor.name])
        if part.labels and part.labels.dtype == "string":
            part.labels.shape[0] += 1
            self._texts.setdefault(part.labels.file, []).append(json.dumps(label, default=str))
        elif part.labels:
            self._append(part.labels, label)
        return self._rows[key]

    def finish(self) -> list[Part]:
        for file, texts in self._texts.items():
            (self._folder / file).write_text(json.dumps(texts), encoding="ascii")
        return list(self._parts.values())

    def split(self, choice: Choice, size: int) -> Split:
        """Gather the stored samples that are among the first `size` of a choice."""
        frequencies = choice.frequencies(size)
        samples = [sample for sample in self.samples if sample.rank < size]
        finished = dict(zip(self._parts, self.finish(), strict=True))
        parts: dict[Sizes, Part] = {}
        for sample in samples:
            if sample.sizes not in parts:
                parts[sample.sizes] = finished[sample.sizes].model_copy(deep=True)
            part = parts[sample.sizes]
            if sample.row == len(part.places):
                part.places.append(sample.place)
                part.frequencies.append(0)
            part.frequencies[sample.row] += frequencies[sample.rank]
        for part in parts.values():
            for tensor in filter(None, [*part.inputs, part.labels]):
                tensor.shape[0] = len(part.places)
        order = {sizes: number for number, sizes in enumerate(parts)}
        return Split(
            parts=list(parts.values()),
            rows=sum(choice.counts[sample.rank] for sample in samples),
            distinct=len({sample.inputs for sample in samples}),
            identity=digest([(order[s.sizes], s.row, s.identity) for s in samples]),
        )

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


def timed_shapes(counts: dict[Sizes, float]) -> dict[Sizes, float]:
    """A few real shapes, each of the mean size of the samples that it stands for, and how many."""
    ordered = sorted(counts, key=_size)
    if len(ordered) <= _TIMED_SHAPES:
        return {sizes: counts[sizes] for sizes in ordered}
    before = np.cumsum([0, *(counts[sizes] for sizes in ordered)])
    bins: dict[float, list[Sizes]] = {}
    for sizes, count in zip(ordered, before.tolist(), strict=False):
        bins.setdefault(count * _TIMED_SHAPES // before[-1], []).append(sizes)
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
            others = [sizes for sizes in counts if sizes[place][1] != size]
            other = max(others, key=counts.__getitem__, default=None)
            chosen |= {other: counts[other]} if other else {}
    return chosen


def _size(sizes: Sizes) -> int:
    return math.prod(size for _, size in sizes)
