"""What a graph's integer inputs feed: the tables that they look up, or the length of a sequence."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from harness.formats.graphs import Lookups
from harness.formats.onnx.graphs import (
    _PASS_THROUGH_OPS,
    attribute,
    constants,
    graphs,
    nodes,
    shape,
    stored_tensors,
)
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.tensors import Array

_BY_AXIS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_SMALL = 2**16  # elements: larger tensors are weights, whose values no shape depends on


def mark_integers(model: Any, declared: list[DeclaredInput]) -> None:
    """Mark the integer inputs that are indices or lengths. This clears the model's weights."""
    if integers := [item for item in declared if "int" in item.dtype]:
        lookups = _LookupFinder(_infer_shapes(model)).lookups
        for item in integers:
            lookups.mark(item, item.name)


def _infer_shapes(model: Any) -> Any:
    for tensor in stored_tensors(model):
        if math.prod(tensor.dims) > _SMALL:  # inference would copy them twice
            tensor.ClearField("raw_data")
    with suppress(Exception):  # a graph that onnx cannot follow may still run
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model)
    return model


class _LookupFinder:
    def __init__(self, model: Any) -> None:
        self.lookups, self._constants = Lookups(), constants(model)
        self._shapes = {
            value.name: shape(value) or []
            for graph in graphs(model.graph)
            for value in [*graph.input, *graph.value_info]
        } | {name: list(tensor.dims) for name, tensor in self._constants.items()}
        self._ranges: dict[str, Axis] = {}  # values that hold 0, 1, 2..., with their lengths
        for node in nodes(model):
            self._add_flows(node)
            self._add_tables(node)
            self._add_lengths(node)

    def _add_flows(self, node: Any) -> None:
        names = list(node.input)
        for source in names[_PASS_THROUGH_OPS.get(node.op_type, slice(0))]:
            for result in node.output:
                self.lookups.add_flow(source, result)
                if self._is_range(source):
                    self._ranges[result] = self._ranges[source]
        if node.op_type == "Add":
            for source, other in (names, names[::-1]):
                if (offset := self._constant_max(other)) is not None:
                    self.lookups.add_flow(source, node.output[0], offset)

    def _add_tables(self, node: Any) -> None:
        names, add_table, rows = list(node.input), self.lookups.add_table, self._rows
        if node.op_type in _BY_AXIS:
            axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
            add_table(names[1], rows(names[0], axis))
        elif node.op_type in ("GatherND", "ScatterND"):
            first = attribute(node, "batch_dims", 0)
            for axis in range(first, first + (rows(names[1], -1) or 1)):
                add_table(names[1], rows(names[0], axis))
        elif node.op_type == "OneHot":
            add_table(names[0], self._constant_max(names[1]))
        elif node.op_type.endswith("EmbedLayerNormalization"):  # ONNX Runtime's fused BERT input
            for indices, table in ((0, 2), (1, 4), (8, 3)):
                if max(indices, table) < len(names):
                    add_table(names[indices], rows(names[table]))

    def _add_lengths(self, node: Any) -> None:
        names, add_length = list(node.input), self.lookups.add_length
        if node.op_type in ("LSTM", "GRU", "RNN") and any(names[4:5]):
            add_length(names[4], self._axis(names[0], attribute(node, "layout", 0)))
        elif node.op_type == "ReverseSequence":
            add_length(names[1], self._axis(names[0], attribute(node, "time_axis", 0)))
        elif node.op_type == "Slice" and names[2:]:
            axis = self._constant_max(names[3]) if any(names[3:4]) else 0
            add_length(names[2], None if axis is None else self._axis(names[0], axis))
        elif node.op_type == "Range":
            self._ranges[node.output[0]] = self._axis(node.output[0], 0)
        elif node.op_type in _COMPARISONS:  # as a padding mask is made
            for positions, limit in (names, names[::-1]):
                if self._is_range(positions):
                    add_length(limit, self._ranges[positions])

    def _is_range(self, name: str) -> bool:
        """Return whether a value holds 0, 1, 2... Exporters fold a fixed Range into a constant."""
        if name not in self._ranges and (stored := self._values(name)) is not None:
            if stored.size < 2 or not np.array_equal(stored.ravel(), np.arange(stored.size)):
                return False
            self._ranges[name] = stored.size
        return name in self._ranges

    def _axis(self, name: str, axis: int) -> Axis:
        axes = self._shapes.get(name, [])
        return axes[axis] if -len(axes) <= axis < len(axes) else None

    def _rows(self, table: str, axis: int = 0) -> int | None:
        return size if isinstance(size := self._axis(table, axis), int) else None

    def _values(self, name: str) -> Array | None:
        tensor = self._constants.get(name)
        if tensor is None or tensor.external_data or not 0 < math.prod(tensor.dims) <= _SMALL:
            return None
        return np.asarray(onnx.numpy_helper.to_array(tensor))

    def _constant_max(self, name: str) -> int | None:
        values = self._values(name)
        return int(values.max()) if values is not None and math.isfinite(values.max()) else None
