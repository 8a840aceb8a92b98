"""What a graph tells about its inputs and its precision, whatever its format."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from harness.matrix.axes import Axis, DeclaredInput

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass
class Lookups:
    """Tracks which of a graph's values are used as table indices or as sequence lengths."""

    _lengths: dict[Hashable, Axis] = field(default_factory=dict)
    _rows: dict[Hashable, list[int]] = field(default_factory=lambda: defaultdict(list))
    _flows: dict[Hashable, list[tuple[Hashable, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add_table(self, indices: Hashable, rows: int | None) -> None:
        if rows:
            self._rows[indices].append(rows)

    def add_length(self, value: Hashable, axis: Axis) -> None:
        """Record that `value` is the valid length of `axis`, which is a size, a name or None."""
        self._lengths[value] = self._lengths.get(value) or axis

    def add_flow(self, source: Hashable, result: Hashable, offset: int = 0) -> None:
        """Record that `result` holds elements of `source`, increased by at most `offset`."""
        self._flows[source].append((result, offset))

    def mark(self, declared: DeclaredInput, start: Hashable) -> None:
        """Set an input's index bound from the tables it reaches, and whether it is a length."""
        bounds: list[int] = []
        seen, pending = set(), [(start, 0)]
        while pending:
            value, offset = pending.pop()
            if value not in seen:
                seen.add(value)
                bounds += [rows - offset for rows in self._rows[value]]
                pending += [(result, offset + more) for result, more in self._flows[value]]
                if value in self._lengths:
                    declared.fill, declared.length = (
                        "length",
                        declared.length or self._lengths[value],
                    )
        declared.index_bound = max(1, min(bounds)) if bounds else None


def float_precision(tensors: Iterable[tuple[str, int]]) -> str:
    """Return the precision of most floating-point elements, given (dtype, size) pairs."""
    elements: Counter[str] = Counter()
    for dtype, size in tensors:
        if "float" in dtype:
            elements[_PRECISIONS.get(dtype, "fp32")] += size
    return elements.most_common(1)[0][0] if elements else "fp32"
