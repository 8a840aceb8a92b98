"""Describe an ExecuTorch program. Its inputs have no names, so they are named by position."""

import struct
from pathlib import Path

from harness.build.requests import Describe, Description
from harness.formats.inspection import check_present, describe_files, float_precision
from harness.formats.pte.program import Program
from harness.matrix.axes import DeclaredInput
from harness.protocol.failures import InvalidError, UnsupportedError, one_line


def describe(task: Describe, out: Path) -> Description:
    path = task.model.file
    if check_present(path, "pte")[4:6] != b"ET":
        raise InvalidError(f"{path.name} is not an ExecuTorch program", "pte")
    try:
        program = Program(path)
        ports, quantised = program.inputs(), program.is_quantised()
    except (ValueError, IndexError, TypeError, struct.error) as error:
        raise InvalidError(f"cannot read {path.name}: {one_line(error)}", "pte") from error
    if not all(port.dtype for port in ports):
        raise UnsupportedError("one of its inputs is not a tensor of a type that can be fed")
    inputs = [
        DeclaredInput(name=f"input_{number}", dtype=str(port.dtype), shape=[*port.sizes])
        for number, port in enumerate(ports)
    ]
    precision = "int8" if quantised else float_precision((item.dtype, 1) for item in inputs)
    return describe_files(task, [path], path, inputs, precision)
