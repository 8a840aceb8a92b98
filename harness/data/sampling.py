"""Choose among the user's rows by their content, so that nothing depends on their order."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.matrix import limits
from harness.protocol.tensors import Array

_PIECE = 2**20  # elements


@dataclass(frozen=True)
class RowSource:
    """One input's data. Where another input has more rows, these repeat."""

    count: int
    row_size: int  # in elements
    read: Callable[[Array], Array]  # from the numbers of some rows to those rows, along axis 0


@dataclass(frozen=True)
class Choice:
    """Distinct rows, in the order in which a sample of any size takes them."""

    rows: list[int]  # the number of each one's first copy
    counts: list[int]  # of its copies
    priorities: list[float]  # with one more, for the first row that is left out

    def frequencies(self, size: int) -> list[float]:
        """Say how many rows each of the first `size` stands for, in proportion."""
        least = max(1, self.priorities[min(size, len(self.rows))])
        return [max(1, count / least) for count in self.counts[:size]]


def choose(hashes: Array, most: int) -> Choice:
    """Take a priority sample (Duffield, Lund and Thorup) of rows, given a 64-bit hash of each.

    It is as good as random and unbiased, and a row that has many copies is always in it.
    """
    distinct, rows, counts = np.unique(hashes, return_index=True, return_counts=True)
    priorities = counts * 2.0**64 / (distinct + 1.0)
    order = np.argsort(-priorities, kind="stable")[: most + 1]
    return Choice(
        rows[order[:most]].tolist(), counts[order[:most]].tolist(), [*priorities[order].tolist(), 0]
    )


def hashes_with_labels(inputs: Array, labels: Array) -> Array:
    """Tell apart the rows that give one input several labels. Others keep their input's hash."""
    both = _mixed(inputs + labels)
    first_copies = np.unique(both, return_index=True)[1]
    distinct, counts = np.unique(inputs[first_copies], return_counts=True)
    return np.where(np.isin(inputs, distinct[counts > 1]), both, inputs)


def by_content(sources: list[RowSource]) -> list[int]:
    """Choose the rows whose outputs are checked, and as many again as spares."""
    total = max(source.count for source in sources)
    step = max(1, _PIECE // max(1, *(source.row_size for source in sources)))
    hashes = np.zeros(total, np.uint64)
    for start in range(0, total, step):
        numbers = np.arange(start, min(start + step, total))
        for source in sources:
            hashes[numbers] = _mixed(hashes[numbers] + _hashes(source.read(numbers % source.count)))
    return choose(hashes, 2 * limits.CHECKED_ROWS).rows


def _hashes(rows: Array) -> Array:
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
    if rows.dtype.kind in "OU":
        return np.fromiter(_text_hashes(rows), np.uint64)
    words = rows.view(f"u{rows.itemsize}").astype(np.uint64)
    places = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    sums: Array = _mixed(words + places).sum(axis=1)
    return sums


def _text_hashes(rows: Array) -> Iterator[int]:
    for row in rows:
        yield int.from_bytes(hashlib.sha256(ascii(row.tolist()).encode()).digest()[:8])


def _mixed(values: Array) -> Array:
    """SplitMix64's finaliser: every bit of a value reaches every bit of its result."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(values ^ values >> np.uint64(31))
