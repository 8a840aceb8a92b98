"""Describe an .ort file. Its graph is optimised already, so only a session can tell its inputs."""

from pathlib import Path

import onnxruntime

from harness.build.requests import Describe, Description
from harness.formats.inspection import check_present, describe_files, ultralytics_metadata
from harness.matrix.axes import DeclaredInput
from harness.protocol.failures import InvalidError, UnsupportedError, one_line

_TYPES = {"float": "float32", "double": "float64"}
_INTEGER_OPERATORS = (b"QLinear", b"QuantizeLinear", b"MatMulInteger", b"DynamicQuantize", b"NBits")


def describe(task: Describe, out: Path) -> Description:
    path = task.model.file
    if check_present(path, "ort")[4:8] != b"ORTM":
        raise InvalidError(f"{path.name} is not in ONNX Runtime's format", "ort")
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise InvalidError(f"cannot read {path.name}: {one_line(error)}", "ort") from error
    inputs = []
    for value in session.get_inputs():
        if not value.type.startswith("tensor("):
            raise UnsupportedError(f"the input '{value.name}' is not a tensor, so it cannot be fed")
        dtype = value.type.removeprefix("tensor(").removesuffix(")")
        inputs.append(
            DeclaredInput(name=value.name, dtype=_TYPES.get(dtype, dtype), shape=value.shape)
        )
    content = path.read_bytes()
    is_half = any(declared.dtype == "float16" for declared in inputs)
    precision = (
        "int8"
        if any(name in content for name in _INTEGER_OPERATORS)
        else "fp16"
        if is_half
        else "fp32"
    )
    metadata = ultralytics_metadata(session.get_modelmeta().custom_metadata_map)
    return describe_files(task, [path], path, inputs, precision).replace(metadata=metadata)
