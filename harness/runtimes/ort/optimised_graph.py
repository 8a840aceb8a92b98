"""Complete ONNX Runtime's recording from the graph that it ran. The exporter runs this.

The profile leaves out attributes, which operands are weights, and weights that a kernel packed.
"""

from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from harness.build.requests import CompleteRecording
from harness.data.values import numpy_type
from harness.results.recording import Node, Operand, Recording
from harness.tensors import Tensor

_PLAIN_ATTRIBUTES = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS)
_FUSIONS = {
    "QuickGelu": ["Sigmoid", "Mul"],
    "BiasGelu": ["Add"],
    "BiasSoftmax": ["Add"],
    "SkipLayerNormalization": ["Add"],
    "SkipSimplifiedLayerNormalization": ["Add"],
    "EmbedLayerNormalization": ["Gather", "Add"],
    "DynamicQuantizeMatMul": ["DynamicQuantizeLinear"],
    "MatMulIntegerToFloat": ["Cast", "Mul"],
}


def complete(task: CompleteRecording, out: Path) -> Recording:
    """Add the saved graph's details to a recording. Compiling providers save no graph."""
    recording = Recording.model_validate_json(task.recording.read_bytes())
    if (file := task.recording.with_name("optimised.onnx")).exists():
        _add_graph(recording, onnx.load(file, load_external_data=False).graph, task.inputs)
    return recording


def _add_graph(recording: Recording, graph: Any, inputs: list[Tensor]) -> None:
    values = {
        tensor.name: Operand(shape=list(tensor.dims), bits=_bits(tensor.data_type), constant=True)
        for tensor in graph.initializer
    }
    for tensor in inputs:
        bits = None if tensor.dtype == "string" else 8 * numpy_type(tensor.dtype).itemsize
        values[tensor.name] = Operand(shape=tensor.shape, bits=bits)
    named = {proto.name: proto for proto in graph.node if proto.name}
    nameless: dict[str, deque[Any]] = defaultdict(deque)  # saved in the order in which they run
    for proto in graph.node:
        if not proto.name:
            nameless[proto.op_type].append(proto)
    for node in recording.nodes:
        proto = named.get(node.name)
        if proto is None and nameless[node.type]:
            proto = nameless[node.type].popleft()
        operands = [] if proto is None else [
            values.get(name, Operand()) if name else None for name in proto.input
        ]  # fmt: skip
        if proto is None or not _shapes_match(operands, node):
            node.inputs = []  # the profile's own list may lack weights
            continue
        node.inputs = operands
        if len(output_names := list(filter(None, proto.output))) == len(node.outputs):
            values |= zip(output_names, node.outputs, strict=True)
        _add_attributes(node, proto)


def _bits(data_type: int) -> int | None:
    name = onnx.TensorProto.DataType.Name(data_type)
    if name == "STRING":
        return None
    is_nibble = name in ("INT4", "UINT4", "FLOAT4E2M1")
    return 4 if is_nibble else int(8 * helper.tensor_dtype_to_np_dtype(data_type).itemsize)


def _shapes_match(operands: list[Operand | None], node: Node) -> bool:
    """Return whether the profile lists the shape of every non-constant operand."""
    profiled = [operand.shape for operand in node.inputs if operand]
    computed = [operand.shape for operand in operands if operand and not operand.constant]
    return all(shape is None or shape in profiled for shape in computed)


def _add_attributes(node: Node, proto: Any) -> None:
    attributes = {attribute.name: attribute for attribute in proto.attribute}
    node.attributes = {
        name: helper.get_attribute_value(attribute)
        for name, attribute in attributes.items()
        if attribute.type in _PLAIN_ATTRIBUTES
    }
    node.fused = list(_FUSIONS.get(node.type, []))
    if node.type in ("Conv", "FusedConv", "NhwcFusedConv") and any(proto.input[3:]):
        node.fused.append("Add")
    if node.type == "FusedMatMul":
        transposes = any(value for name, value in node.attributes.items() if "trans" in name)
        node.fused.append("Transpose" if transposes else "Mul")
    if "activation" in attributes:
        node.fused.append(attributes["activation"].s.decode(errors="replace"))
