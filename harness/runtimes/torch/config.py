"""A cell's settings for PyTorch."""

from harness.protocol.failures import UnavailableError, UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec

_HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


def resolve(cell: CellSpec) -> RuntimeSettings:
    """Resolve a cell's settings. None keeps PyTorch's default."""
    new_precision = None if cell.precision == cell.model_precision else cell.precision
    if new_precision == "int8" and cell.device != "cpu":
        raise UnavailableError("PyTorch's int8 kernels run on the CPU only")
    if cell.stateful_module and cell.clients > 1:
        raise UnsupportedError("a run changes this module, so several clients cannot share it")
    if cell.device == "mps" and cell.clients > 1:
        raise UnsupportedError("MPS crashes when several threads use it", "leave out `concurrency`")
    on_arm = (cell.architecture or "").lower() in ("arm64", "aarch64")
    on_cuda, mode = cell.device == "cuda", cell.options.get("compile")
    if mode and cell.generates:
        raise UnsupportedError("`compile` would compile again as a generation's cache grows")
    settings: RuntimeSettings = {
        "device": device_name(cell.device, cell.index),
        "num_threads": cell.threads,
        "dtype": _HALF_TYPES.get(new_precision or ""),
        "quantize_dynamic": new_precision == "int8",
        "quantized_engine": "qnnpack" if new_precision == "int8" and on_arm else None,
        "channels_last": cell.options.get("channels_last", False),
        "compile_mode": "default" if mode is True else mode or None,
        "cudnn_benchmark": cell.options.get("cudnn_benchmark", False) if on_cuda else None,
        "allow_tf32": cell.precision == "tf32" if on_cuda and cell.precision != "auto" else None,
    }
    return settings | _aot_settings(cell, settings) if cell.options.get("aot") else settings


def _aot_settings(cell: CellSpec, settings: RuntimeSettings) -> RuntimeSettings:
    """Return the AOTInductor settings. The cache key includes the processor and version."""
    obstacles = {
        f"the {cell.device} device": cell.device not in ("cpu", "cuda"),
        "`compile`": settings["compile_mode"],
        "int8": settings["quantize_dynamic"],
        "a module that a run changes": cell.stateful_module,
        "a generation": cell.generates,
    }
    if obstacle := next((name for name, applies in obstacles.items() if applies), None):
        raise UnsupportedError(f"`aot` does not go with {obstacle}")
    conversion = {
        key: settings[key] or False for key in ("device", "dtype", "channels_last", "allow_tf32")
    }
    made_for = {"processor": cell.processor or "", "version": cell.version or ""}
    return {"conversion": conversion | made_for, "runners": cell.clients}


def device_name(kind: str, index: int | None) -> str:
    """Return the device's name as `torch.device` takes it."""
    return f"{kind}:{index or 0}" if kind in ("cuda", "xpu") else kind
