"""Lower an ONNX file's precision with ONNX Runtime's own tools."""

import tempfile
import traceback
from pathlib import Path

import onnx
import onnxruntime as ort

from harness.formats.onnx import files as onnx_files
from harness.formats.onnx import graphs as onnx_graphs
from harness.protocol.failures import UnavailableError, UnsupportedError
from harness.protocol.runtime import Calibration, Conversion, Converted
from harness.protocol.tensors import Array

_PER_CHANNEL_OPSET = 13  # where DequantizeLinear gained its axis
_INLINE_BYTES = 3 * 2**29  # protobuf stops at 2 GB
_FOR_TENSORRT = {
    # It refuses an int32 bias and any zero point, which a quantised Softmax always has.
    "op_types_to_quantize": ["Conv", "ConvTranspose", "Gemm", "MatMul"],
    "extra_options": {"ActivationSymmetric": True, "QuantizeBias": False, "DedicatedQDQPair": True},
}


def convert(task: Conversion) -> Converted:
    ort.disable_telemetry_events()
    match task.precision:
        case "fp16":
            return _ort_fp16(task, task.out / "model.onnx")
        case "int8":
            return _ort_int8(task, task.out / "model.onnx")
    raise UnavailableError(
        f"ONNX Runtime has no tool that converts a model to {task.precision}",
        f"give a model that is {task.precision} already",
    )


def _is_large(path: Path) -> bool:
    names = [path.name, *onnx_files.external_files(onnx_files.read(path), path)]
    return sum((path.parent / name).stat().st_size for name in names) > _INLINE_BYTES


def _ort_fp16(task: Conversion, to: Path) -> Converted:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # Inferring types serialises the model, which is possible only before large weights are in it.
    typed = onnx.shape_inference.infer_shapes(onnx_files.read(task.path))
    onnx.load_external_data_for_model(typed, str(task.path.parent))
    model = OnnxModel(convert_float_to_float16(typed, keep_io_types=True, disable_shape_infer=True))
    model.remove_cascaded_cast_nodes()
    model.remove_useless_cast_nodes()
    model.save_model_to_file(str(to), use_external_data_format=_is_large(task.path))
    return Converted(to)


def _ort_int8(task: Conversion, to: Path) -> Converted:
    from onnxruntime import quantization

    symmetric = task.options.get("symmetric")
    dynamic = not symmetric and onnx_graphs.has_attention(onnx_files.read(task.path))
    settings = {
        "per_channel": True,  # one scale a tensor tripled MiniLM's error
        "reduce_range": not symmetric,  # full 8-bit weights saturate on x86 processors without VNNI
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": _is_large(task.path),
    }
    # The quantiser writes beside the file that it reads, which must not be the user's folder.
    with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
        folded = Path(scratch, "folded.onnx")
        _fold(task.path, folded)
        if dynamic:  # fixed ranges cannot hold a transformer's outliers
            quantization.quantize_dynamic(
                folded, to, op_types_to_quantize=["MatMul", "Gemm"], **settings
            )
            note = (
                "int8 is dynamic, as ONNX Runtime advises for transformers: nothing is calibrated"
            )
        else:
            settings["per_channel"] = _raise_opset(folded, _PER_CHANNEL_OPSET)
            types = quantization.QuantType
            settings["activation_type"] = types.QInt8 if symmetric else types.QUInt8
            reader = _CalibrationReader(task.calibration)
            quantization.quantize_static(
                folded, to, reader, **settings, **(_FOR_TENSORRT if symmetric else {})
            )
            note = task.calibration.note
    if onnx_graphs.precision(onnx_files.read(to)) != "int8":
        raise UnsupportedError("ONNX Runtime's quantiser finds nothing to quantise in this model")
    return Converted(to, [note])


def _fold(path: Path, to: Path) -> None:
    """Fold constants and batch normalisation into weights, which are what gets quantised."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(to)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "folded.data")
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _raise_opset(path: Path, least: int) -> bool:
    """Whether the file now has that opset, or a later one."""
    model = onnx.load(path, load_external_data=False)
    if any(entry.version >= least for entry in model.opset_import if not entry.domain):
        return True
    try:
        onnx.save(onnx.version_converter.convert_version(onnx.load(path), least), path)
    except Exception:  # an operator without a conversion, or a file over 2 GB
        traceback.print_exc()
        return False
    return True


class _CalibrationReader:
    """A calibration in the form that ONNX Runtime reads."""

    def __init__(self, calibration: Calibration) -> None:
        self._batches = iter(calibration)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._batches, None)
