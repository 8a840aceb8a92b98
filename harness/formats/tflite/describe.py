"""Describe a TFLite file."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from harness.build.requests import Describe, Description
from harness.formats.inspection import check_present, describe_files, float_precision
from harness.formats.tflite.ports import ports_of
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import InvalidError, UnsupportedError, one_line


def describe(task: Describe, out: Path) -> Description:
    path = task.model.file
    if check_present(path, "tflite")[4:8] != b"TFL3":
        raise InvalidError(f"{path.name} is not a TFLite model", "tflite")
    try:
        interpreter = Interpreter(str(path))
    except ValueError as error:
        raise InvalidError(f"cannot read {path.name}: {one_line(error)}", "tflite") from error
    inputs = [_declare_input(*named_port) for named_port in ports_of(interpreter)[0].items()]
    return describe_files(task, [path], path, inputs, precision(interpreter))


def precision(interpreter: Any) -> str:
    tensors = interpreter.get_tensor_details()
    if any(len(tensor["quantization_parameters"]["scales"]) for tensor in tensors):
        return "int8"
    return float_precision(
        (np.dtype(t["dtype"]).name, math.prod(t["shape"].tolist())) for t in tensors
    )


def _declare_input(name: str, port: dict[str, Any]) -> DeclaredInput:
    dtype = np.dtype(port["dtype"])
    if dtype.kind not in "fiub":
        raise UnsupportedError(f"the input '{name}' is of type {dtype.name}, which cannot be fed")
    shape: list[Axis] = [None if size < 0 else size for size in port["shape_signature"].tolist()]
    # A quantised input stands for real numbers, so any of its values is valid.
    bound = np.iinfo(dtype).max + 1 if port["quantization"][0] and dtype.kind in "iu" else None
    return DeclaredInput(name=name, dtype=dtype.name, shape=shape, index_bound=bound)
