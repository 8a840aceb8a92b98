"""The file that a runtime runs at a precision, made with that runtime's own tools.

Inputs and outputs keep their types, so that every cell of a column is fed the same bytes.
"""

import importlib.util
import math
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.inputs import generate as inputs
from harness.protocol.failures import UnavailableError, UnsupportedError, is_out_of_memory, one_line
from harness.tasks import Convert, Exported
from harness.worker.tensors import Array

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 128
_PER_CHANNEL_OPSET = 13  # where DequantizeLinear gained its axis
_INLINE_BYTES = 3 * 2**29  # protobuf stops at 2 GB


class Calibration:
    """Batches that show a quantiser how large activations get."""

    def __init__(self, task: Convert) -> None:
        self._task = task
        found = [inputs.values(item, task.dims, task.seed) for item in task.inputs]
        self._given = min(max((values.samples for values in found), default=0), _MOST_SAMPLES)
        self._batches = math.ceil((self._given or _RANDOM_SAMPLES) / task.dims.get("batch", 1))

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[dict[str, Array]]:
        task = self._task
        first = 0 if self._given else 1  # random values other than those that will be checked
        for turn in range(first, first + self._batches):
            yield inputs.arrays(task.inputs, task.dims, task.seed, turn)

    @property
    def note(self) -> str:
        if self._given:
            return f"int8 was calibrated on {self._given} of the given samples"
        return (
            "int8 was calibrated on random data only, so its error says little about real inputs; "
            "give `file` or `images`"
        )


def convert(task: Convert, out: Path) -> Exported:
    if task.runtime == "openvino":
        return _for_openvino(task, out / "model.xml")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    match task.precision:
        case "fp16":
            return _ort_fp16(task, out / "model.onnx")
        case "int8":
            return _ort_int8(task, out / "model.onnx")
    raise UnavailableError(
        f"ONNX Runtime has no tool that converts a model to {task.precision}",
        f"give a model that is {task.precision} already",
    )


def _is_large(path: Path) -> bool:
    from harness.formats.onnx import files as onnx_files

    names = [path.name, *onnx_files.external_files(onnx_files.read(path), path)]
    return sum((path.parent / name).stat().st_size for name in names) > _INLINE_BYTES


def _ort_fp16(task: Convert, to: Path) -> Exported:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    from harness.formats.onnx import files as onnx_files

    # Inferring types serialises the model, which is possible only before large weights are in it.
    typed = onnx.shape_inference.infer_shapes(onnx_files.read(task.path))
    onnx.load_external_data_for_model(typed, str(task.path.parent))
    model = OnnxModel(convert_float_to_float16(typed, keep_io_types=True, disable_shape_infer=True))
    model.remove_cascaded_cast_nodes()
    model.remove_useless_cast_nodes()
    model.save_model_to_file(str(to), use_external_data_format=_is_large(task.path))
    return Exported(file=Path(to.name))


def _ort_int8(task: Convert, to: Path) -> Exported:
    from onnxruntime import quantization

    from harness.formats.onnx import files as onnx_files
    from harness.formats.onnx import graphs as onnx_graphs

    dynamic = onnx_graphs.has_attention(onnx_files.read(task.path))
    settings = {
        "per_channel": True,  # one scale a tensor tripled MiniLM's error
        "reduce_range": True,  # full 8-bit weights saturate on x86 processors without VNNI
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
            calibration = Calibration(task)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                folded, to, _Reader(calibration), activation_type=unsigned, **settings
            )
            note = calibration.note
    if onnx_graphs.precision(onnx_files.read(to)) != "int8":
        raise UnsupportedError("ONNX Runtime's quantiser finds nothing to quantise in this model")
    return Exported(file=Path(to.name), notes=[note])


def _fold(path: Path, to: Path) -> None:
    """Fold constants and batch normalisation into weights, which are what gets quantised."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(to)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "folded.data")
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _raise_opset(path: Path, least: int) -> bool:
    """Whether the file now has that opset, or a later one."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    if any(entry.version >= least for entry in model.opset_import if not entry.domain):
        return True
    try:
        onnx.save(onnx.version_converter.convert_version(onnx.load(path), least), path)
    except Exception:  # an operator without a conversion, or a file over 2 GB
        traceback.print_exc()
        return False
    return True


class _Reader:
    """A calibration in the form that ONNX Runtime reads."""

    def __init__(self, calibration: Calibration) -> None:
        self._batches = iter(calibration)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._batches, None)


def _for_openvino(task: Convert, to: Path) -> Exported:
    if task.precision == "int8" and not importlib.util.find_spec("nncf"):
        raise UnavailableError("int8 for OpenVINO needs NNCF", "pip install nncf")
    import openvino as ov

    try:
        model = ov.Core().read_model(task.path)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(f"OpenVINO cannot read this model: {one_line(error)}") from error
    notes = []
    if task.precision == "int8":
        calibration = Calibration(task)
        model, notes = _nncf_int8(model, task, calibration), [calibration.note]
    # bf16 is a setting of the compiler, which rounds fp32 weights itself.
    ov.save_model(model, to, compress_to_fp16=task.precision == "fp16")
    return Exported(file=Path(to.name), notes=notes)


def _nncf_int8(model: Any, task: Convert, calibration: Calibration) -> Any:
    import nncf
    import openvino as ov

    from harness.formats.ir import files as ir_files

    items = {item.declared.name: item for item in task.inputs}
    names = [next(name for name in ir_files.names(port) if name in items) for port in model.inputs]
    shapes = [[-1 if isinstance(axis, str) else axis for axis in items[n].axes] for n in names]
    model.reshape(dict(enumerate(map(ov.PartialShape, shapes))))
    keys = [port.get_any_name() for port in model.inputs]
    batches = nncf.Dataset(
        calibration, lambda batch: {key: batch[name] for key, name in zip(keys, names, strict=True)}
    )
    model = nncf.quantize(
        model,
        batches,
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if ir_files.has_attention(model) else None,
    )
    if ir_files.precision(model) != "int8":
        raise UnsupportedError("NNCF finds nothing to quantise in this model")
    return model
