"""Define the int8 quantisation options, which mean the same in every runtime."""

from collections.abc import Mapping
from dataclasses import replace

from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import CellSpec, Option, SearchFacts, Variant

KEYS = ("quantization", "calibration", "int8_error")
_ERRORS = (0.1, 0.03, 0.01, 0.003)  # that a search tries as `int8_error`


def check_option(key: str, value: Option, **choices: tuple[str, ...]) -> tuple[str, Option] | None:
    """Validate an int8 option against the runtime's `choices`. Return None for other keys."""
    name = key.lower().replace("isation", "ization")
    if name == "int8_error":
        if not isinstance(value, float) or not 0 < value < 1:
            raise ValueError(f"int8_error is a relative error, such as 0.03, not '{value}'")
        return name, value
    if name in choices and str(value).lower() not in choices[name]:
        raise ValueError(f"{name} is one of {', '.join(choices[name])}, not '{value}'")
    return (name, str(value).lower()) if name in choices else None


def split(cell: CellSpec) -> tuple[dict[str, Option], CellSpec]:
    """Split a cell into the converter's options, and the cell without them."""
    conversion = {key: value for key, value in cell.options.items() if key in KEYS}
    if conversion and (cell.precision != "int8" or cell.model_precision != "fp32"):
        raise UnsupportedError(f"`{min(conversion)}` goes with `precision: int8`, on an fp32 model")
    calibrated = conversion.get("quantization") == "static" or conversion.keys() & {
        "calibration",
        "int8_error",
    }
    if cell.generates and calibrated:
        raise UnsupportedError("a generation is not calibrated", "use `quantization: weights`")
    if "calibration" in conversion and conversion.setdefault("quantization", "static") != "static":
        raise UnsupportedError("only `quantization: static` is calibrated")
    if "int8_error" in conversion and conversion.get("quantization") == "weights":
        raise UnsupportedError("`int8_error` does not go with `quantization: weights`")
    return conversion, replace(
        cell, options={k: v for k, v in cell.options.items() if k not in KEYS}
    )


def for_generation() -> list[Variant]:
    """List weight-only variants, since reading the weights dominates the time of a token."""
    return [Variant("int8", gain=3), Variant("int4", gain=4.5)]


def static_and_dynamic(facts: SearchFacts) -> list[Variant]:
    """List static and dynamic int8. Static ranges suit convolutions, and rarely a transformer."""
    gains = {"static": 3, "dynamic": 2} if facts.images else {"dynamic": 3, "static": 2}
    return [Variant("int8", {"quantization": name}, gain=gain) for name, gain in gains.items()]


def int8(options: Mapping[str, Option], gain: float, *calibrations: str) -> Variant:
    """Build an int8 variant whose fallbacks are other calibrations, then more float layers."""
    fallbacks = [Variant("int8", {**options, "calibration": name}) for name in calibrations]
    fallbacks += [
        Variant("int8", {**options, "int8_error": error}, error=error) for error in _ERRORS
    ]
    return Variant("int8", options, gain=gain, gentler=fallbacks)
