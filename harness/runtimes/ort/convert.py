"""Convert an ONNX file to fp16, int8 or int4 with ONNX Runtime's own tools."""

import tempfile
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from onnxruntime import quantization

from harness.formats.onnx import files as onnx_files
from harness.formats.onnx import graphs as onnx_graphs
from harness.protocol.failures import UnavailableError, UnsupportedError
from harness.protocol.runtime import Calibration, Conversion, Converted
from harness.protocol.tensors import Inputs
from harness.runtimes.ort.fp16 import to_fp16
from harness.runtimes.ort.histograms import fixed_bins, tensor_ranges
from harness.runtimes.ort.sensitivity import Sensitivity

_PER_CHANNEL_OPSET = 13  # where DequantizeLinear gained its axis
_MATMULS = ["MatMul", "Gemm"]
_WEIGHTED = ["Conv", "ConvTranspose", *_MATMULS]
# TensorRT refuses an int32 bias and any zero point, which a quantised Softmax always has.
_FOR_TENSORRT = {"ActivationSymmetric": True, "QuantizeBias": False, "DedicatedQDQPair": True}
_CALIBRATIONS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}
_INT8_ACCURACY_LEVEL = 4  # as MatMulNBits numbers its levels of accuracy
_BLOCKS = {
    "int8": {"bits": 8, "block_size": 128, "is_symmetric": True},
    "int4": {"bits": 4, "block_size": 32, "is_symmetric": False},
}

Quantiser = Callable[[list[str]], None]  # it leaves the nodes of these names in floating point


def convert(task: Conversion) -> Converted:
    ort.disable_telemetry_events()
    if str(task.path).lower().endswith(".ort"):
        raise UnsupportedError(
            "an .ort file cannot be converted", "give the ONNX file that it was made from"
        )
    if task.precision == "fp16":
        return to_fp16(task, task.out / "model.onnx")
    if task.precision in ("int8", "int4"):
        return _quantise(task, task.out / "model.onnx")
    raise UnavailableError(
        f"ONNX Runtime has no tool that converts a model to {task.precision}",
        f"give a model that is {task.precision} already",
    )


def _quantise(task: Conversion, to: Path) -> Converted:
    has_attention = onnx_graphs.has_attention(onnx_files.read(task.path))
    # Fixed ranges cannot hold a transformer's outliers.
    default = "dynamic" if has_attention and not task.options.get("symmetric") else "static"
    if default == "dynamic" and task.options.get("without_dynamic"):
        default = "static" if "int8_error" in task.options else "weights"
    default = "weights" if task.generates or task.precision == "int4" else default
    method = task.options.get("quantization", default)
    # The quantiser writes beside the file that it reads, which must not be the user's folder.
    with tempfile.TemporaryDirectory(dir=to.parent) as scratch:
        folded, run = Path(scratch, "folded.onnx"), None
        _fold_constants(task.path, folded)
        if method == "weights":
            _quantise_weights(folded, to, task.precision, onnx_files.is_large(task.path))
            notes = [f"only the weights are stored in {task.precision}: nothing is calibrated"]
        elif method == "dynamic":
            run, types = _dynamic_quantiser(task, folded, to), _MATMULS
            advised = ", as ONNX Runtime advises for transformers" if has_attention else ""
            notes = [f"int8 is dynamic{advised}: nothing is calibrated"]
        else:
            run, types = _static_quantiser(task, folded, to, has_attention), _WEIGHTED
            notes = [task.calibration.note]
        if run and (limit := task.options.get("int8_error")):
            layers = Sensitivity(folded, types, task.calibration)
            notes.append(_limit_error(float(limit), layers, run, to, method == "static"))
        elif run:
            run([])
    if onnx_graphs.precision(onnx_files.read(to)) != "int8":
        raise UnsupportedError("ONNX Runtime's quantiser finds nothing to quantise in this model")
    return Converted(to, notes)


def _limit_error(limit: float, layers: Sensitivity, run: Quantiser, to: Path, static: bool) -> str:
    """Leave the most sensitive layers in floating point until the error is within the limit."""
    count = layers.fewest_to_leave(limit)
    while True:
        excluded = layers.most_sensitive(count, with_sources=static)
        if set(layers.errors) <= set(excluded):
            raise UnsupportedError(f"no layer can be int8 within an error of {limit}")
        run(excluded)
        if layers.error_of(to) <= limit:
            kept = len(layers.errors.keys() & set(excluded))
            return f"{kept} of {len(layers.errors)} layers are left in floating point"
        count += 1 + count // 2


def _settings(task: Conversion) -> dict[str, Any]:
    return {
        "per_channel": True,  # one scale per tensor tripled MiniLM's error
        # Full 8-bit weights saturate on x86 processors without VNNI.
        "reduce_range": not task.options.get("symmetric"),
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": onnx_files.is_large(task.path),
    }


def _dynamic_quantiser(task: Conversion, path: Path, to: Path) -> Quantiser:
    run = partial(quantization.quantize_dynamic, path, to, _MATMULS, **_settings(task))
    # It first turns each Gemm into a MatMul of another name.
    return lambda excluded: run(
        nodes_to_exclude=[*excluded, *(f"{name}_MatMul" for name in excluded)]
    )


def _static_quantiser(task: Conversion, path: Path, to: Path, has_attention: bool) -> Quantiser:
    symmetric, types = task.options.get("symmetric"), quantization.QuantType
    method = _CALIBRATIONS[str(task.options.get("calibration", "minmax"))]
    # Calibrate one batch at a time, or all activations would be held in memory.
    extra = {"CalibStridedMinMax": 1} | (_FOR_TENSORRT if symmetric else {})
    settings = _settings(task) | {
        "per_channel": _raise_opset(path, _PER_CHANNEL_OPSET),
        "activation_type": types.QInt8 if symmetric else types.QUInt8,
        "op_types_to_quantize": _WEIGHTED if symmetric or has_attention else None,
        "calibrate_method": quantization.CalibrationMethod[method],
        "extra_options": extra,
    }

    def reader() -> _CalibrationReader:
        return _CalibrationReader(task.calibration)

    ranges = None if method == "MinMax" else tensor_ranges(path, reader(), settings)

    def quantise(excluded: list[str]) -> None:
        with nullcontext() if ranges is None else fixed_bins(ranges):
            quantization.quantize_static(path, to, reader(), nodes_to_exclude=excluded, **settings)

    return quantise


def _quantise_weights(path: Path, to: Path, precision: str, large: bool) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx.load(path))
    model.replace_gemm_with_matmul()
    quantiser = MatMulNBitsQuantizer(
        model.model, accuracy_level=_INT8_ACCURACY_LEVEL, **_BLOCKS[precision]
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(to), large)


def _fold_constants(path: Path, to: Path) -> None:
    """Fold constants and batch normalisation into weights, which are what gets quantised."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(to)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "folded.data")
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _raise_opset(path: Path, least: int) -> bool:
    """Upgrade the file to at least opset `least`, and return whether that succeeded."""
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
    """Adapts calibration data to ONNX Runtime, which requests ranges in order."""

    def __init__(self, calibration: Calibration) -> None:
        self._batches, self._count, self._remaining = iter(calibration), len(calibration), 0

    def __len__(self) -> int:
        return self._count

    def set_range(self, start_index: int, end_index: int) -> None:
        self._remaining = end_index - start_index

    def get_next(self) -> Inputs | None:
        self._remaining -= 1
        return next(self._batches, None) if self._remaining >= 0 else None
