"""A cell's settings for ONNX Runtime, under the names of its own API."""

from collections.abc import Mapping

from harness.protocol import quantization
from harness.protocol.failures import UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, Option

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "directml": "DmlExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
NVIDIA = ("cuda", "tensorrt")
_MEMORY = {"cuda": "cuda", "tensorrt": "cuda", "directml": "dml", "webgpu": "webgpu"}
_SESSION_KEYS = ("session.", "optimization.", "mlas.", "ep.dml.")
_GRAPH_CAPTURE = (
    "enable_cuda_graph", "trt_cuda_graph_enable", "enable_graph_capture", "enableGraphCapture",
)  # fmt: skip
_DISABLED_PASSES = "optimization.disable_specified_optimizers"
_CANNOT_GENERATE = {
    "tensorrt": ("TensorRT would rebuild its engine as a generation's cache grows", "use ort-cuda"),
    "coreml": ("CoreML refuses the empty cache that a generation starts with", "use torch-mps"),
}
_HOSTS = {"cpp": "the C++ host", "csharp": "the C# host"}


def resolve(cell: CellSpec) -> RuntimeSettings:
    conversion, cell = quantization.split(cell)
    if _is_tensorrt_int8(cell):
        conversion["symmetric"] = True
        if conversion.get("quantization", "static") != "static":
            raise UnsupportedError("TensorRT takes only symmetric, signed int8 with fixed ranges")
    elif (cell.device, cell.precision, cell.model_precision) == ("cuda", "int8", "fp32"):
        conversion["without_dynamic"] = True  # CUDA has no DynamicQuantizeLinear
    _refuse_on_any_host(cell)
    if cell.host != "python":
        _refuse_on_a_native_host(cell)
    options = dict(cell.options)
    level = str(options.pop("optimization_level", "all"))
    session = {key: options.pop(key) for key in cell.options if key.startswith(_SESSION_KEYS)}
    if "enable_graph_capture" in options:  # as the provider's option, it does only half the work
        session["ep.dml.enable_graph_capture"] = options.pop("enable_graph_capture")
    if _is_tensorrt_int8(cell):  # that pass would bring back the int32 biases that TensorRT refuses
        disabled = session.get(_DISABLED_PASSES), "WeightBiasQuantization"
        session[_DISABLED_PASSES] = ";".join(map(str, filter(None, disabled)))
    if cell.device != "cpu":
        session["session.record_ep_graph_assignment_info"] = True
    return {
        "providers": _providers(cell, options),
        "graph_optimization_level": (
            "ORT_DISABLE_ALL" if level == "disable" else f"ORT_ENABLE_{level.upper()}"
        ),
        "intra_op_num_threads": cell.threads or 0,
        # DirectML needs this off, and sequential execution, which is the default.
        "enable_mem_pattern": cell.device != "directml",
        "session_config": _as_text(session),
        "captures_graph": bool(_graph_capture(cell)),
        "preload_dlls": cell.device in NVIDIA,
        # The device of bound tensors. Only CUDA memory has a device index.
        "binding": {
            "device_type": _MEMORY.get(cell.device, "cpu"),
            "device_id": (cell.index or 0) if cell.device in NVIDIA else 0,
        },
        "conversion": conversion,
        # TensorRT computes in TF32 by default, and its provider has no switch for that.
        "environment": (
            {"NVIDIA_TF32_OVERRIDE": "0"}
            if (cell.device, cell.precision) == ("tensorrt", "fp32")
            else {}
        ),
    }


def _providers(cell: CellSpec, user_options: dict[str, Option]) -> list[dict[str, object]]:
    """List the providers, the target's first. TensorRT falls back to CUDA."""
    gpu: dict[str, Option] = {"device_id": cell.index or 0}
    defaults: dict[str, dict[str, Option]] = {
        "cuda": gpu | ({} if cell.precision == "auto" else {"use_tf32": cell.precision == "tf32"}),
        "tensorrt": gpu
        | {"trt_fp16_enable": cell.precision == "fp16"}
        | ({"trt_layer_norm_fp32_fallback": True} if cell.precision == "fp16" else {})
        | ({"trt_int8_enable": True} if _is_tensorrt_int8(cell) else {}),
        "directml": gpu,
        "coreml": {"ModelFormat": "MLProgram"},  # the older format may compute in fp16
    }
    chosen = {cell.device: defaults.get(cell.device, {}) | user_options}
    if cell.device == "tensorrt":
        chosen["cuda"] = defaults["cuda"]
    return [
        {"name": PROVIDERS[kind], "options": _as_text(options, kind in ("tensorrt", "directml"))}
        for kind, options in chosen.items()
    ]


def _graph_capture(cell: CellSpec) -> str | None:
    """Return the name of the option that enables graph capture, if one is set."""
    on = (key for key in _GRAPH_CAPTURE if str(cell.options.get(key)).lower() in ("1", "true"))
    return next(on, None)


def _is_tensorrt_int8(cell: CellSpec) -> bool:
    return cell.device == "tensorrt" and "int8" in (cell.precision, cell.model_precision)


def _as_text(options: Mapping[str, Option], in_words: bool = False) -> dict[str, str]:
    """Format options as strings. Two providers need "True", and all others need "1"."""
    return {
        key: str(int(value) if isinstance(value, bool) and not in_words else value)
        for key, value in options.items()
    }


def _refuse_on_any_host(cell: CellSpec) -> None:
    if cell.generates and cell.device in _CANNOT_GENERATE:
        raise UnsupportedError(*_CANNOT_GENERATE[cell.device])
    if cell.device in ("directml", "webgpu") and cell.clients > 1:
        raise UnsupportedError(f"{PROVIDERS[cell.device]} runs one request at a time in a session")
    capture = _graph_capture(cell)
    if capture and (
        not cell.inference_only or cell.shapes_vary or cell.generates or cell.clients > 1
    ):
        needs = "`mode: inference_only`, one input shape and one request at a time"
        raise UnsupportedError(f"{capture} needs {needs}")


def _refuse_on_a_native_host(cell: CellSpec) -> None:
    host, remedy = _HOSTS[cell.host], "use `host: python`"
    if cell.device in ("tensorrt", "coreml"):
        raise UnsupportedError(f"{host} does not run ONNX Runtime on {cell.device}", remedy)
    if capture := _graph_capture(cell):
        raise UnsupportedError(f"{host} cannot read the outputs of {capture}", remedy)
    if cell.device == "webgpu" and cell.inference_only:  # SynchronizeOutputs does not wait
        reason = f"{host} cannot wait for WebGPU in `mode: inference_only`"
        raise UnsupportedError(reason, "use `mode: full` or `host: python`")
