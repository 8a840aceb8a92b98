"""The options that choose how a model becomes int8. They mean the same in every runtime."""

from collections.abc import Mapping
from dataclasses import replace

from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import CellSpec, Option, SearchFacts, Variant

KEYS = ("quantization", "calibration", "int8_error")
_ERRORS = (0.1, 0.03, 0.01, 0.003)  # that a search tries as `int8_error`


def check_option(key: str, value: Option, **choices: tuple[str, ...]) -> tuple[str, Option] | None:
    """None for any other key. `choices` has the runtime's methods and calibrations."""
    name = key.lower().replace("isation", "ization")
    if name == "int8_error":
        if not isinstance(value, float) or not 0 < value < 1:
            raise ValueError(f"int8_error is a relative error, such as 0.03, not '{value}'")
        return name, value
    if name in choices and str(value).lower() not in choices[name]:
        raise ValueError(f"{name} is one of {', '.join(choices[name])}, not '{value}'")
    return (name, str(value).lower()) if name in choices else None


def split(cell: CellSpec) -> tuple[dict[str, Option], CellSpec]:
    """The converter's options, and the cell without them."""
    own = {key: value for key, value in cell.options.items() if key in KEYS}
    if own and (cell.precision != "int8" or cell.model_precision != "fp32"):
        raise UnsupportedError(f"`{min(own)}` goes with `precision: int8`, on an fp32 model")
    calibrated = own.get("quantization") == "static" or own.keys() & {"calibration", "int8_error"}
    if cell.generates and calibrated:
        raise UnsupportedError("a generation is not calibrated", "use `quantization: weights`")
    if "calibration" in own and own.setdefault("quantization", "static") != "static":
        raise UnsupportedError("only `quantization: static` is calibrated")
    if "int8_error" in own and own.get("quantization") == "weights":
        raise UnsupportedError("`int8_error` does not go with `quantization: weights`")
    return own, replace(cell, options={k: v for k, v in cell.options.items() if k not in KEYS})


def for_generation(facts: SearchFacts) -> list[Variant]:
    """A token's time is that of reading the weights, so what helps is to store fewer bits."""
    return [Variant("int8", gain=3), Variant("int4", gain=4.5)] if facts.on_cpu else []


def static_and_dynamic(facts: SearchFacts) -> list[Variant]:
    """Fixed ranges suit convolutions, and rarely a transformer."""
    gains = {"static": 3, "dynamic": 2} if facts.images else {"dynamic": 3, "static": 2}
    return [Variant("int8", {"quantization": name}, gain=gain) for name, gain in gains.items()]


def int8(options: Mapping[str, Option], gain: float, *calibrations: str) -> Variant:
    """With the other calibrations, and then ever more layers in floating point, to fall back on."""
    fallbacks = [Variant("int8", {**options, "calibration": name}) for name in calibrations]
    fallbacks += [
        Variant("int8", {**options, "int8_error": error}, error=error) for error in _ERRORS
    ]
    return Variant("int8", options, gain=gain, gentler=fallbacks)
