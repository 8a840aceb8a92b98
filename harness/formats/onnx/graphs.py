"""Read an ONNX graph: its inputs, its precision, and what kind of model it is."""

import math
from collections.abc import Iterator
from typing import Any

import onnx

from harness.formats.graphs import float_precision
from harness.matrix.axes import Axis, DeclaredInput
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
