"""Convert an ONNX file to fp16, int8 or int4 with ONNX Runtime's own tools."""

from pathlib import Path

import onnx
import onnxruntime as ort

from harness.formats.onnx import files as onnx_files
from harness.protocol.failures import UnavailableError
from harness.protocol.runtime import Conversion, Converted
from harness.runtimes.ort import int8


def convert(task: Conversion) -> Converted:
    ort.disable_telemetry_events()
    match task.precision:
        case "fp16":
            return _convert_to_fp16(task, task.out / "model.onnx")
        case "int8" | "int4":
            return int8.quantise(task, task.out / "model.onnx")
    raise UnavailableError(
        f"ONNX Runtime has no tool that converts a model to {task.precision}",
        f"give a model that is {task.precision} already",
    )


def _convert_to_fp16(task: Conversion, to: Path) -> Converted:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # Inferring types serialises the model, which is possible only before large weights are in it.
    typed = onnx.shape_inference.infer_shapes(onnx_files.read(task.path))
    onnx.load_external_data_for_model(typed, str(task.path.parent))
    ports = [port.name for port in (*typed.graph.input, *typed.graph.output)]
    # A cache goes from one step to the next, and would be cast twice each time.
    kept = [name for name in ports if not (task.generates and "." in name)]
    model = OnnxModel(convert_float_to_float16(typed, keep_io_types=kept, disable_shape_infer=True))
    model.remove_cascaded_cast_nodes()
    model.remove_useless_cast_nodes()
    model.save_model_to_file(str(to), use_external_data_format=onnx_files.is_large(task.path))
    return Converted(to)
