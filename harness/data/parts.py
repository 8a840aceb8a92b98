"""Store preprocessed samples by shape, and choose the shapes that stand for them in timing."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.sampling import Choice
from harness.digests import digest
from harness.protocol.tensors import Array
from harness.tensors import Part, RowNumber, Split, StoredSample, Tensor, as_bytes, write_value

Sizes = tuple[tuple[str, int], ...]  # of a row's named axes

_TIMED_SHAPES = 4


class FittedRow(NamedTuple):
    """A row of inputs, in the types that the model takes."""

    sizes: Sizes
    inputs: dict[str, Array]
    context: Any


class _Added(NamedTuple):
    rank: int  # in the order in which samples are chosen
    number: int  # of the stored sample, which its copies share
    content: str  # the digest of its inputs
    identity: str  # that of its source and its label


class PartWriter:
    """Appends each row to the files of its shape, so that memory does not grow."""

    def __init__(self, folder: Path, stem: str, dtypes: dict[str, str]) -> None:
        self._folder, self._stem, self._dtypes = folder, stem, dtypes
        self._values = Path(f"{stem}-values.bin")
        self._part_numbers: dict[Sizes, int] = {}
        self._sample_numbers: dict[object, int] = {}
        self._samples: list[StoredSample] = []
        self._added: list[_Added] = []
        self.parts: list[Part] = []
        self.corpus: list[RowNumber] = []

    def add_row(self, row: FittedRow) -> RowNumber:
        number = self._part_numbers.setdefault(row.sizes, len(self.parts))
        if number == len(self.parts):
            tensors = [
                Tensor(
                    name=name,
                    dtype=self._dtypes[name],
                    shape=[0, *array.shape],
                    file=Path(f"{self._stem}-{number}-{at}.bin"),
                )
                for at, (name, array) in enumerate(row.inputs.items())
            ]
            self.parts.append(Part(dims=dict(row.sizes), inputs=tensors))
        part = self.parts[number]
        for tensor in part.inputs:
            with (self._folder / tensor.file).open("ab") as file:
                file.write(row.inputs[tensor.name].tobytes())
            tensor.shape[0] += 1
        part.contexts.append(self._write(row.context))
        return number, part.count - 1

    def add_sample(
        self,
        rank: int,
        place: str,
        rows: list[FittedRow],
        label: Any,
        content: str,
        identity: str,
        key: object,
    ) -> None:
        """Samples with the same `key` are stored once."""
        number = self._sample_numbers.setdefault(key, len(self._samples))
        if number == len(self._samples):
            stored = [self.add_row(row) for row in rows]
            self._samples.append(StoredSample(place=place, rows=stored, label=self._write(label)))
        self._added.append(_Added(rank, number, content, identity))

    def split(self, choice: Choice, size: int, labelled: bool) -> Split:
        """Gather the samples among the first `size` of a choice, which were also stored first."""
        frequencies, added = choice.frequencies(size), [a for a in self._added if a.rank < size]
        if not added:
            return Split()
        samples = [sample.replace() for sample in self._samples[: 1 + max(a.number for a in added)]]
        for entry in added:
            samples[entry.number].frequency += frequencies[entry.rank]
        counts = {
            part: row + 1 for part, row in (*self.corpus, *(r for s in samples for r in s.rows))
        }
        parts = [
            part.replace(
                inputs=[t.replace(shape=[counts[number], *t.shape[1:]]) for t in part.inputs],
                contexts=part.contexts[: counts[number]],
            )
            for number, part in enumerate(self.parts[: len(counts)])
        ]
        return Split(
            parts=parts,
            samples=samples,
            corpus=self.corpus,
            values=as_bytes(self._values),
            labelled=labelled,
            rows=sum(choice.counts[entry.rank] for entry in added),
            distinct=len({entry.content for entry in added}),
            identity=digest([(entry.number, entry.identity) for entry in added]),
        )

    def _write(self, value: Any) -> int:
        with (self._folder / self._values).open("ab") as file:
            return write_value(file, value)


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
