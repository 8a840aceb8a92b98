"""Read what ExecuTorch's runtime does not expose. A deployment script holds a copy of this code.

ExecuTorch's own reader takes seconds to import. Field numbers are those of program.fbs.
"""

import mmap
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

_TENSOR, _KERNEL_CALL, _QUANTISED_VALUE = 5, 1, 2
_DTYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32",
    7: "float64", 11: "bool",
}  # fmt: skip


class Port(NamedTuple):
    dtype: str | None  # None for what cannot be fed
    sizes: list[int]
    order: list[int]  # of its axes in memory


class Program:
    """The method `forward` of a .pte file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        plans = {plan.text(0): plan for plan in _Fields.at(self._data, 0).tables(1)}
        if "forward" not in plans:
            raise ValueError(f"it has no method forward, only: {', '.join(plans)}")
        self._plan = plans["forward"]

    def inputs(self) -> list[Port]:
        values = self._plan.tables(2)
        return [_port(values[number]) for number in self._plan.numbers(3, number_types.Int32Flags)]

    def undelegated(self) -> dict[str, int]:
        names = [operator.text(0) for operator in self._plan.tables(6)]
        steps = (step for chain in self._plan.tables(5) for step in chain.tables(2))
        calls = (step.table(1) for step in steps if step.number(0) == _KERNEL_CALL)
        return dict(Counter(names[call.number(0, number_types.Int32Flags)] for call in calls))

    def is_quantised(self) -> bool:
        graphs = (
            _Fields.at(self._data, header.start() + int.from_bytes(header[1], "little"))
            for header in re.finditer(rb"\0{4}XH00\x1e\0(.{4})", self._data, re.DOTALL)
        )  # of the XNNPACK delegate
        delegated = (value.number(0) for graph in graphs for value in graph.tables(2))
        return _QUANTISED_VALUE in delegated or any("quantized" in n for n in self.undelegated())


def laid_out(tensor: Any, order: list[int]) -> Any:
    """Convert to the program's memory layout. ExecuTorch silently miscomputes with any other."""
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(n) for n in sorted(order)])


def _port(value: "_Fields") -> Port:
    if value.number(0) != _TENSOR:
        return Port(None, [], [])
    tensor = value.table(1)
    return Port(
        _DTYPES.get(tensor.number(0)), tensor.numbers(2, number_types.Int32Flags), tensor.numbers(3)
    )


class _Fields:
    def __init__(self, table: Any) -> None:
        self._table = table

    @classmethod
    def at(cls, data: Any, pointer: int) -> "_Fields":
        return cls(Table(data, Table(data, 0).Indirect(pointer)))

    def number(self, field: int, kind: Any = number_types.Uint8Flags) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, kind))

    def text(self, field: int) -> str:
        return str(self._table.String(self._position(field)).decode())

    def table(self, field: int) -> "_Fields":
        return self.at(self._table.Bytes, self._position(field))

    def numbers(self, field: int, kind: Any = number_types.Uint8Flags) -> list[int]:
        return [self._table.Get(kind, position) for position in self._items(field, kind.bytewidth)]

    def tables(self, field: int) -> list["_Fields"]:
        return [self.at(self._table.Bytes, position) for position in self._items(field, 4)]

    def _position(self, field: int) -> int:
        return int(self._table.Pos + self._table.Offset(4 + 2 * field))

    def _items(self, field: int, width: int) -> range:
        if not (offset := self._table.Offset(4 + 2 * field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + width * self._table.VectorLen(offset), width)
