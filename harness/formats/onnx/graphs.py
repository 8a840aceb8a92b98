"""Inspect an ONNX graph: its inputs and how they are used, its precision and its kind."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from harness.formats.inspection import Lookups, float_precision
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import UnsupportedError
from harness.protocol.tensors import Array

_DTYPES = {
    "FLOAT": "float32", "DOUBLE": "float64", "FLOAT16": "float16", "BFLOAT16": "bfloat16",
    "BOOL": "bool", "STRING": "string",
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_QUANTISED = (
    "QLinear", "Quantize", "Dequantize", "Integer", "QGemm", "QAttention", "NBits", "Quantized",
)  # fmt: skip
# Operators whose outputs hold elements of these inputs, unchanged.
_PASS_THROUGH_OPS = {
    **dict.fromkeys(
        (
            "Cast", "CastLike", "Compress", "Expand", "Flatten", "Gather", "GatherElements",
            "GatherND", "Identity", "Pad", "ReduceMax", "Reshape", "Slice", "Split", "Squeeze",
            "Tile", "Transpose", "Unsqueeze",
        ),
        slice(1),
    ),
    "Concat": slice(None),
    "Where": slice(1, None),
}  # fmt: skip
_BY_AXIS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
KEEP_IN_FP32 = "keep in fp32"  # the doc string with which our exports mark such a node
_SMALL = 2**16  # elements: larger tensors are weights, whose values no shape depends on


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or function, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(body)


def nodes(model: Any) -> list[Any]:
    roots = [model.graph, *model.functions]
    return [node for root in roots for graph in graphs(root) for node in graph.node]


def stored_tensors(model: Any) -> Iterator[Any]:
    for root in [model.graph, *model.functions]:
        for graph in graphs(root):
            yield from getattr(graph, "initializer", ())
            for sparse in getattr(graph, "sparse_initializer", ()):
                yield from (sparse.values, sparse.indices)
    for node in nodes(model):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def tensor_type(value: Any) -> Any:
    optional = value.type.HasField("optional_type")
    return (value.type.optional_type.elem_type if optional else value.type).tensor_type


def _dtype(element_type: int) -> str | None:
    return _DTYPES.get(onnx.TensorProto.DataType.Name(element_type))


def shape(value: Any) -> list[Axis] | None:
    tensor = tensor_type(value)
    if not tensor.HasField("shape"):
        return None
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else (axis.dim_param if axis.dim_param not in ("", "?", "-1", "None") else None)
        for axis in tensor.shape.dim
    ]


def inputs(model: Any) -> list[DeclaredInput]:
    """List the inputs that must be fed, which excludes initializers."""
    weights = {tensor.name for tensor in model.graph.initializer}
    declared = []
    for value in model.graph.input:
        if value.name in weights:
            continue
        element_type = tensor_type(value).elem_type
        if not (dtype := _dtype(element_type)):
            kind = onnx.TensorProto.DataType.Name(element_type).lower()
            what = f"a {kind} tensor" if element_type else "not a tensor"
            raise UnsupportedError(f"the input '{value.name}' is {what}, which cannot be fed")
        declared.append(DeclaredInput(name=value.name, dtype=dtype, shape=shape(value)))
    return declared


def precision(model: Any) -> str:
    if any(mark in node.op_type for node in nodes(model) for mark in _QUANTISED):
        return "int8"
    sizes = [(_dtype(t.data_type) or "", math.prod(t.dims)) for t in stored_tensors(model)]
    sizes += [(_dtype(tensor_type(value).elem_type) or "", 1) for value in model.graph.input]
    return float_precision(sizes)


def has_attention(model: Any) -> bool:
    """Return whether a softmax's output multiplies other activations, as in a transformer."""
    all_nodes = nodes(model)
    weights = {name for node in all_nodes if node.op_type == "Softmax" for name in node.output}
    for node in all_nodes:
        if weights.intersection(node.input):
            if node.op_type in ("MatMul", "Einsum"):
                return True
            weights.update(node.output if node.op_type in _PASS_THROUGH_OPS else ())
    return any("Attention" in node.op_type for node in all_nodes)


def constants(model: Any) -> dict[str, Any]:
    """Map value names to initializers and the tensors of Constant nodes."""
    tensors: dict[str, Any] = {}
    for graph in graphs(model.graph):
        tensors |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                tensors[node.output[0]] = node.attribute[0].t
    return tensors


def attribute(node: Any, name: str, default: int) -> int:
    return next((entry.i for entry in node.attribute if entry.name == name), default)


def is_training(model: Any) -> bool:
    """Return whether any Dropout node is in training mode."""
    stored = constants(model)
    flags = [
        stored.get(n) for node in nodes(model) if node.op_type == "Dropout" for n in node.input[2:]
    ]
    return any(flag and onnx.numpy_helper.to_array(flag).any() for flag in flags)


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
                if (offset := self._max_value(other)) is not None:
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
            add_table(names[0], self._max_value(names[1]))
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
            axis = self._max_value(names[3]) if any(names[3:4]) else 0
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

    def _max_value(self, name: str) -> int | None:
        values = self._values(name)
        return int(values.max()) if values is not None and math.isfinite(values.max()) else None
