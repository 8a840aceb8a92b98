"""Read an ONNX graph: its inputs, its precision and the tables that its inputs look up."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import onnx
import onnx.inliner

from harness.formats.graphs import Lookups, float_precision
from harness.matrix.inputs import Axis, DeclaredInput
from harness.protocol.failures import UnsupportedError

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
_CARRIERS = {
    **dict.fromkeys(
        (
            "Cast", "CastLike", "Compress", "Expand", "Flatten", "Gather", "GatherElements",
            "GatherND", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile",
            "Transpose", "Unsqueeze",
        ),
        slice(1),
    ),
    "Concat": slice(None),
    "Where": slice(1, None),
}  # fmt: skip
_BY_AXIS = ("Gather", "GatherElements", "ScatterElements", "GatherBlockQuantized")
_SMALL = 1024  # elements: larger tensors are weights, whose values no shape depends on


def graphs(graph: Any) -> Iterator[Any]:
    """A graph or function, and the bodies of its loops and branches."""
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


def _shape(value: Any) -> list[Axis] | None:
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
    """The inputs that must be fed. Drops the model's weights on the way."""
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
        declared.append(DeclaredInput(name=value.name, dtype=dtype, shape=_shape(value)))
    if integers := [item for item in declared if "int" in item.dtype]:
        lookups = _lookups(_with_shapes(model))
        for item in integers:
            item.index_bound = lookups.bound(item.name)
    return declared


def precision(model: Any) -> str:
    if any(mark in node.op_type for node in nodes(model) for mark in _QUANTISED):
        return "int8"
    sizes = [(_dtype(t.data_type) or "", math.prod(t.dims)) for t in stored_tensors(model)]
    sizes += [(_dtype(tensor_type(value).elem_type) or "", 1) for value in model.graph.input]
    return float_precision(sizes)


def has_attention(model: Any) -> bool:
    """Whether a softmax's weights multiply other activations, as in a transformer."""
    every = nodes(model)
    weights = {name for node in every if node.op_type == "Softmax" for name in node.output}
    for node in every:
        if weights.intersection(node.input):
            if node.op_type in ("MatMul", "Einsum"):
                return True
            weights.update(node.output if node.op_type in _CARRIERS else ())
    return any("Attention" in node.op_type for node in every)


def _with_shapes(model: Any) -> Any:
    for tensor in stored_tensors(model):
        if math.prod(tensor.dims) > _SMALL:  # inference would copy them twice
            tensor.ClearField("raw_data")
    with suppress(Exception):  # a graph that onnx cannot follow may still run
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model)
    return model


def _lookups(model: Any) -> Lookups:
    shapes: dict[str, list[Any]] = {}
    constants: dict[str, Any] = {}
    for graph in graphs(model.graph):
        shapes |= {v.name: _shape(v) or [] for v in [*graph.input, *graph.value_info]}
        constants |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                constants[node.output[0]] = node.attribute[0].t
    shapes |= {name: list(tensor.dims) for name, tensor in constants.items()}

    def rows(table: str, axis: int = 0) -> int | None:
        shape = shapes.get(table, [])
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else None

    def largest(name: str) -> int | None:
        tensor = constants.get(name)
        if tensor is None or tensor.external_data or not 0 < math.prod(tensor.dims) <= _SMALL:
            return None
        value = onnx.numpy_helper.to_array(tensor).max()
        return int(value) if math.isfinite(value) else None

    lookups = Lookups()
    for node in nodes(model):
        names = list(node.input)
        for source in names[_CARRIERS.get(node.op_type, slice(0))]:
            for result in node.output:
                lookups.add_flow(source, result)
        if node.op_type == "Add":
            for source, other in (names, names[::-1]):
                if (offset := largest(other)) is not None:
                    lookups.add_flow(source, node.output[0], offset)
        elif node.op_type in _BY_AXIS:
            axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
            lookups.add_table(names[1], rows(names[0], axis))
        elif node.op_type in ("GatherND", "ScatterND"):
            first = next((a.i for a in node.attribute if a.name == "batch_dims"), 0)
            for axis in range(first, first + (rows(names[1], -1) or 1)):
                lookups.add_table(names[1], rows(names[0], axis))
        elif node.op_type == "OneHot":
            lookups.add_table(names[0], largest(names[1]))
        elif node.op_type.endswith("EmbedLayerNormalization"):  # ONNX Runtime's fused BERT input
            for indices, table in ((0, 2), (1, 4), (8, 3)):
                if max(indices, table) < len(names):
                    lookups.add_table(names[indices], rows(names[table]))
    return lookups
