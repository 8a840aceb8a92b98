"""Describe an OpenVINO IR file."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import openvino as ov
import yaml

from harness.build.requests import Describe, Description
from harness.formats.inspection import (
    Lookups,
    check_present,
    describe_files,
    float_precision,
    ultralytics_metadata,
)
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import InvalidError, UnsupportedError, one_line

_DTYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
    "boolean": "bool", "string": "string",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
# Operators whose outputs hold elements of these inputs, unchanged.
_PASS_THROUGH_OPS = {
    **dict.fromkeys(
        (
            "Broadcast", "Convert", "ConvertLike", "Gather", "GatherElements", "Pad", "Reshape",
            "Slice", "Split", "Squeeze", "StridedSlice", "Tile", "Transpose", "Unsqueeze",
            "VariadicSplit",
        ),
        slice(1),
    ),
    "Concat": slice(None),
    "Select": slice(1, None),
}  # fmt: skip
_SEQUENCE_LENGTHS = {"LSTMSequence": 3, "GRUSequence": 2, "RNNSequence": 2}  # by input number


def describe(task: Describe, out: Path) -> Description:
    path = task.model.file
    check_present(path, "openvino")
    weights = path.with_suffix(".bin")
    files = [path, weights] if weights.is_file() else [path]
    try:
        model = ov.Core().read_model(path)
    except RuntimeError as error:
        if weights.is_file():
            check_present(weights, "openvino")
        cause = one_line(error) if weights.is_file() else f"{weights.name} is not beside it"
        problem = f"cannot read {path.name} as OpenVINO IR: {cause}"
        raise InvalidError(problem, "openvino") from error
    lookups = _lookups(model)
    inputs = [_declare_input(port, lookups) for port in model.inputs]
    described = describe_files(task, files, files[-1], inputs, precision(model))
    with suppress(OSError, yaml.YAMLError):
        stored = yaml.safe_load(path.with_name("metadata.yaml").read_bytes())
        described.metadata = ultralytics_metadata(stored)
    return described


def _name(port: Any) -> str:
    """Choose the name that the model's author most likely gave an input."""
    friendly = port.get_node().get_friendly_name()
    known = sorted(port.get_names(), key=lambda name: (name != friendly, name.isdigit(), name))
    return str([*known, friendly][0])


def _declare_input(port: Any, lookups: Lookups) -> DeclaredInput:
    name, element_type = _name(port), port.get_element_type().get_type_name()
    if element_type not in _DTYPES:
        raise UnsupportedError(f"the input '{name}' is of type {element_type}, which cannot be fed")
    declared = DeclaredInput(name=name, dtype=_DTYPES[element_type], shape=_shape(port))
    if "int" in declared.dtype:
        lookups.mark(declared, _port_id(port))
    return declared


def _shape(port: Any) -> list[Axis] | None:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return [axis.get_length() if axis.is_static else None for axis in shape]


def precision(model: Any) -> str:
    sizes = [(port.get_element_type().get_type_name(), 1) for port in model.inputs]
    for op in model.get_ops():
        if op.get_type_name() == "FakeQuantize":
            return "int8"
        if op.get_type_name() == "Constant":
            sizes.append((op.get_element_type().get_type_name(), math.prod(op.shape)))
    quantised = sum(size for name, size in sizes if name in ("i8", "u8", "i4", "u4"))
    if 2 * quantised > sum(size for _, size in sizes) and quantised > len(model.inputs):
        return "int8"
    return float_precision((_DTYPES.get(name, ""), size) for name, size in sizes)


def has_attention(model: Any) -> bool:
    """Return whether a softmax's output multiplies other activations, as in a transformer."""
    weights = set()
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        weighted = any(port.get_node().get_name() in weights for port in op.input_values())
        if "Attention" in kind or (weighted and kind in ("MatMul", "Einsum")):
            return True
        if kind == "Softmax" or (weighted and kind in _PASS_THROUGH_OPS):
            weights.add(op.get_name())
    return False


def _port_id(port: Any) -> tuple[str, int]:
    return port.get_node().get_name(), port.get_index()


def _max_value(port: Any) -> int | None:
    node = port.get_node()
    if node.get_type_name() != "Constant" or not port.get_element_type().is_integral():
        return None
    return int(node.get_data().max()) if math.prod(node.shape) else None


def _lookups(model: Any) -> Lookups:
    lookups = Lookups()
    for op in model.get_ops():
        kind, ports = op.get_type_name(), op.input_values()
        for source in ports[_PASS_THROUGH_OPS.get(kind, slice(0))]:
            for result in op.outputs():
                lookups.add_flow(_port_id(source), _port_id(result))
        if kind == "Add":
            for source, other in (ports, ports[::-1]):
                if (offset := _max_value(other)) is not None:
                    lookups.add_flow(_port_id(source), _port_id(op.output(0)), offset)
        elif kind in _SEQUENCE_LENGTHS:
            steps = (_shape(ports[0]) or [None, None])[1]
            lookups.add_length(_port_id(ports[_SEQUENCE_LENGTHS[kind]]), steps)
        elif kind == "OneHot":
            lookups.add_table(_port_id(ports[0]), _max_value(ports[1]))
        elif kind in ("Gather", "GatherElements") or kind.startswith("Embedding"):
            axis = _max_value(ports[2]) if kind == "Gather" else op.get_attributes().get("axis", 0)
            shape = _shape(ports[0])
            if shape and axis is not None and isinstance(rows := shape[axis], int):
                lookups.add_table(_port_id(ports[1]), rows)
    return lookups
