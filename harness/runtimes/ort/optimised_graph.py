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
    """Providers that compile their graphs save none, and their recordings stay as they are."""
    recording = Recording.model_validate_json(task.recording.read_bytes())
    if (file := task.recording.with_name("optimised.onnx")).exists():
        _add_graph(recording, onnx.load(file, load_external_data=False).graph, task.inputs)
    return recording


def _add_graph(recording: Recording, graph: Any, inputs: list[Tensor]) -> None:
    values = {
        each.name: Operand(shape=list(each.dims), bits=_bits(each.data_type), constant=True)
        for each in graph.initializer
    }
    for each in inputs:
        bits = None if each.dtype == "string" else 8 * numpy_type(each.dtype).itemsize
        values[each.name] = Operand(shape=each.shape, bits=bits)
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
        if proto is None or not _agree(operands, node):
            node.inputs = []  # the profile's own list may lack weights
            continue
        node.inputs = operands
        if len(made := list(filter(None, proto.output))) == len(node.outputs):
            values |= zip(made, node.outputs, strict=True)
        _add_attributes(node, proto)


def _bits(data_type: int) -> int | None:
    name = onnx.TensorProto.DataType.Name(data_type)
    if name == "STRING":
        return None
    is_nibble = name in ("INT4", "UINT4", "FLOAT4E2M1")
    return 4 if is_nibble else int(8 * helper.tensor_dtype_to_np_dtype(data_type).itemsize)


def _agree(operands: list[Operand | None], node: Node) -> bool:
    """Every computed operand is among those that the profile lists."""
    profiled = [each.shape for each in node.inputs if each]
    computed = [each.shape for each in operands if each and not each.constant]
    return all(shape is None or shape in profiled for shape in computed)


def _add_attributes(node: Node, proto: Any) -> None:
    given = {each.name: each for each in proto.attribute}
    node.attributes = {
        name: helper.get_attribute_value(each)
        for name, each in given.items()
        if each.type in _PLAIN_ATTRIBUTES
    }
    node.fused = list(_FUSIONS.get(node.type, []))
    if node.type in ("Conv", "FusedConv", "NhwcFusedConv") and any(proto.input[3:]):
        node.fused.append("Add")
    if node.type == "FusedMatMul":
        transposes = any(value for name, value in node.attributes.items() if "trans" in name)
        node.fused.append("Transpose" if transposes else "Mul")
    if "activation" in given:
        node.fused.append(given["activation"].s.decode(errors="replace"))
