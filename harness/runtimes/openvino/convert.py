"""Write OpenVINO IR at a precision, with OpenVINO's own tools."""

import importlib.util
from pkgutil import resolve_name

import openvino as ov

from harness.protocol.failures import UnavailableError, UnsupportedError, is_out_of_memory, one_line
from harness.protocol.runtime import Conversion, Converted


def convert(task: Conversion) -> Converted:
    quantised = task.precision in ("int8", "int4")
    if quantised and not importlib.util.find_spec("nncf"):
        raise UnavailableError(f"{task.precision} for OpenVINO needs NNCF", "pip install nncf")
    try:
        model = ov.Core().read_model(task.path)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(f"OpenVINO cannot read this model: {one_line(error)}") from error
    notes = []
    if quantised:
        model, notes = resolve_name("harness.runtimes.openvino.int8:quantise")(model, task)
    ov.save_model(model, task.out / "model.xml", compress_to_fp16=task.precision == "fp16")
    return Converted(task.out / "model.xml", notes)
