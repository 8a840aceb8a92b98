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


def by_content(sources: list[RowSource]) -> list[int]:
    """The rows with the smallest hashes, in that order: more than are checked, as spares."""
    total, most = max(each.count for each in sources), 2 * limits.CHECKED_ROWS
    step = max(1, _PIECE // max(1, *(each.row_size for each in sources)))
    best, hashes = np.empty(0, np.int64), np.empty(0, np.uint64)
    for start in range(0, total, step):
        numbers = np.arange(start, min(start + step, total))
        new = np.zeros(len(numbers), np.uint64)
        for source in sources:
            new = _mixed(new + _hashes(source.read(numbers % source.count)))
        best, hashes = np.append(best, numbers), np.append(hashes, new)
        smallest = np.argsort(hashes, kind="stable")[:most]
        best, hashes = best[smallest], hashes[smallest]
    return list(map(int, best))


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
