"""A cell's settings for OpenVINO: the device's name and the properties to compile with."""

from harness.protocol import quantization
from harness.protocol.failures import UnavailableError, UnsupportedError
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec

_HINTS = {"fp16": "f16", "bf16": "bf16"}


def resolve(cell: CellSpec) -> RuntimeSettings:
    conversion, cell = quantization.split(cell)
    if cell.precision == "int4" and not cell.generates:  # reshaping unpacks the weights
        raise UnsupportedError("OpenVINO's int4 is for a model that generates", "ask for int8")
    properties = {"PERFORMANCE_HINT": "THROUGHPUT" if cell.clients > 1 else "LATENCY"}
    if cell.clients > 1:
        properties["PERFORMANCE_HINT_NUM_REQUESTS"] = str(cell.clients)
    # Automatic batching would add a second's wait for a batch that never fills.
    if cell.device != "cpu" and "AUTO_BATCH_TIMEOUT" not in cell.options:
        properties["ALLOW_AUTO_BATCHING"] = "NO"
    if cell.threads and cell.device == "cpu":
        properties["INFERENCE_NUM_THREADS"] = str(cell.threads)
    # Most devices default to bf16 or f16, which is allowed for a quantised graph off the CPU.
    if cell.precision != "auto" and (
        cell.precision not in ("int8", "int4") or cell.device == "cpu"
    ):
        properties["INFERENCE_PRECISION_HINT"] = _precision_hint(cell)
        if cell.generates and cell.device != "npu":  # or the cache is int8, whatever the hint
            properties["KV_CACHE_PRECISION"] = _precision_hint(cell)
    for key, value in cell.options.items():
        properties[key] = ("YES" if value else "NO") if isinstance(value, bool) else str(value)
    return {
        "device": device_name(cell.device, cell.index),
        "properties": properties,
        "remote_tensors": cell.inference_only and cell.device == "gpu",
        **({"conversion": conversion} if conversion else {}),
    }


def device_name(kind: str, index: int | None) -> str:
    """Return the device's name as `compile_model` takes it."""
    return kind.upper() + (f".{index}" if index else "")


def _precision_hint(cell: CellSpec) -> str:
    native, hint = cell.device_precisions, _HINTS.get(cell.precision, "f32")
    if native is None:
        return hint
    if cell.device == "cpu":  # given an unsupported type, it would use its default
        return hint if cell.precision in native else "f32"
    if hint == "f32" and "fp32" not in native:
        reason = f"this {cell.device.upper()} does not compute in fp32"
        raise UnavailableError(reason, "ask for `precision: fp16` or auto")
    return hint
