"""Describe operators as a runtime ran them, with the shapes that determine their cost."""

import math
from typing import Any

from harness.datamodel import DataModel


class Operand(DataModel):
    shape: list[int] | None = None
    bits: int | None = None  # of one element
    constant: bool | None = False  # None where the runtime does not tell

    @property
    def bytes(self) -> int | None:
        if self.shape is None or self.bits is None:
            return None
        return math.ceil(math.prod(self.shape) * self.bits / 8)


class Node(DataModel):
    type: str
    name: str = ""
    inputs: list[Operand | None] = []  # None stands for one that is left out, or is no tensor
    outputs: list[Operand] = []
    attributes: dict[str, Any] = {}
    fused: list[str] = []
    is_view: bool = False  # its output is its input's memory
    device: str | None = None
    kernel: str | None = None
    calls: int = 0  # in all the runs that count, as is the time
    total_ns: float = 0

    def input_shape(self, position: int) -> list[int]:
        return _known(self.inputs[position])

    @property
    def output_shape(self) -> list[int]:
        return _known(self.outputs[0])


class Span(DataModel):
    name: str
    category: str
    start_ns: int
    duration_ns: int


class Recording(DataModel):
    """Holds a profiling worker's result. Times are sums over `runs` runs."""

    runs: int
    run_ns: int
    outside_ns: dict[str, float]  # the parts that could be measured
    nodes: list[Node]
    spans: list[Span]
    notes: list[str]
    untimed: list[str] = []  # the nodes that ran, and have no time of their own


def _known(operand: Operand | None) -> list[int]:
    if operand is None or operand.shape is None:
        raise LookupError("the runtime gave no shape")
    return operand.shape
