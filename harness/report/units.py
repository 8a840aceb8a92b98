"""Parse quantities from the command line. A missing unit is refused, never guessed."""

import math
import re

from harness.errors import BadInputError, canonical
from harness.matrix.targets import requests_per_second
from harness.results.metrics import METRICS, OBJECTIVES, Metric

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1, "s": 1e3}
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_BYTES = {
    "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
    "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40,
}  # fmt: skip


def milliseconds(text: str, option: str) -> float:
    return _quantity(text, option, _MILLISECONDS, "a time with its unit, such as 20ms or 1.5s")


def seconds(text: str, option: str) -> float:
    """Parse a duration. A bare number is seconds, as everywhere in a matrix."""
    duration = _quantity(text, option, _SECONDS, "a duration, such as 90s or 5m")
    if not 0 < duration <= 1e6:
        raise BadInputError(f"{option} takes a duration above 0, and up to a million seconds")
    return duration


def request_rate(text: object, option: str) -> float | None:
    """Parse a rate into requests per second."""
    try:
        return None if text is None else requests_per_second(text)
    except ValueError as error:
        raise BadInputError(f"{option}: {error}") from None


def price(text: object, option: str) -> float | None:
    """Parse a price in any currency, whose sign may come first."""
    if text is None:
        return None
    expected = "a price above 0, such as 0.34"
    if not (amount := _quantity(str(text).strip().lstrip("$€£¥"), option, {"": 1}, expected)):
        raise BadInputError(f"{option} takes {expected}")
    return amount


def size_in_bytes(text: str, option: str) -> float:
    return _quantity(text, option, _BYTES, "a size with its unit, such as 500MB or 2GiB")


def percentage(text: str, option: str) -> float:
    """Parse a percentage into a fraction."""
    return _quantity(text, option, {"%": 0.01}, "a percentage, such as 10%")


def fraction(text: str, option: str) -> float:
    return _quantity(text, option, {"": 1, "%": 0.01}, "a relative error, such as 1e-2 or 1%")


def objective(text: str, option: str) -> Metric:
    try:
        return METRICS[canonical(text, OBJECTIVES, {"cold_start": "cold-start"}, "objective")]
    except ValueError as error:
        raise BadInputError(f"{option}: {error}") from None


def budgets(option: str, **given: object) -> dict[str, float]:
    """Parse budgets by metric, each in its unit. `option` spells their names, as in "--max-{}"."""
    readers = {"ms": milliseconds, "bytes": size_in_bytes, "": fraction, "%": percentage}
    return {
        name: readers[METRICS[name].unit](str(text), option.format(name))
        for name, text in given.items()
        if text is not None
    }


def _quantity(text: str, option: str, units: dict[str, float], expected: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\S*)", text.strip().lower())
    if not match or match[2] not in units or math.isinf(float(match[1])):
        raise BadInputError(f"{option} takes {expected}, not '{text}'")
    return float(match[1]) * units[match[2]]
