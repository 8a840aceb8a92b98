"""Write OpenVINO IR at a precision, with OpenVINO's own tools."""

import importlib.util
from typing import Any

import openvino as ov

from harness.formats.ir import files as ir_files
from harness.formats.ir.ports import input_names
from harness.protocol.failures import UnavailableError, UnsupportedError, is_out_of_memory, one_line
from harness.protocol.runtime import Conversion, Converted


def convert(task: Conversion) -> Converted:
    if task.precision == "int8" and not importlib.util.find_spec("nncf"):
        raise UnavailableError("int8 for OpenVINO needs NNCF", "pip install nncf")
    try:
        model = ov.Core().read_model(task.path)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(f"OpenVINO cannot read this model: {one_line(error)}") from error
    notes = []
    if task.precision == "int8":
        model, notes = _quantised(model, task), [task.calibration.note]
    ov.save_model(model, task.out / "model.xml", compress_to_fp16=task.precision == "fp16")
    return Converted(task.out / "model.xml", notes)


def _quantised(model: Any, task: Conversion) -> Any:
    import nncf

    names = input_names(model, task.shapes)
    model.reshape({number: ov.PartialShape(task.shapes[name]) for number, name in enumerate(names)})
    keys = [port.get_any_name() for port in model.inputs]
    batches = nncf.Dataset(
        task.calibration,
        lambda batch: {key: batch[name] for key, name in zip(keys, names, strict=True)},
    )
    model = nncf.quantize(
        model,
        batches,
        subset_size=len(task.calibration),
        model_type=nncf.ModelType.TRANSFORMER if ir_files.has_attention(model) else None,
    )
    if ir_files.precision(model) != "int8":
        raise UnsupportedError("NNCF finds nothing to quantise in this model")
    return model
