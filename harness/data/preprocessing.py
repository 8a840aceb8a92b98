"""Preprocess a sample of any kind. `medium` is its kind's module in media/."""

import base64
import io
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np


def preprocessor(
    medium: Any, kind: str, settings: dict[str, Any], folder: Path
) -> Callable[..., Any]:
    """Return the function that turns a decoded sample into inputs."""
    if kind != "function":
        return cast(Callable[..., Any], medium.preprocessor(kind, folder, **settings))
    sys.path.insert(0, str(folder))
    namespace = runpy.run_path(str(folder / settings["file"]))
    return cast(Callable[..., Any], namespace[settings["name"]])


def by_input(result: Any, ranks: dict[str, int]) -> dict[str, Any]:
    """Map a preprocessor's result to inputs, without the batch axis that `ranks` counts."""
    if not hasattr(result, "keys"):
        result = dict(zip(ranks, result if isinstance(result, tuple) else [result], strict=False))
    elif len(ranks) == len(result) == 1:
        result = dict(zip(ranks, result.values(), strict=True))
    arrays = {name: np.asarray(result[name]) for name in ranks if name in result}
    return {n: a[0] if a.ndim == ranks[n] and len(a) == 1 else a for n, a in arrays.items()}


def to_base64(file: Path | bytes) -> str:
    return base64.b64encode(file if isinstance(file, bytes) else file.read_bytes()).decode()


def from_base64(given: Any, what: str) -> io.BytesIO:
    """Return the bytes that a request holds. A path or a URL is refused, and never opened."""
    try:
        encoded = given.partition("base64,")[2] if given.startswith("data:") else given
        return io.BytesIO(base64.b64decode("".join(encoded.split()), validate=True))
    except (AttributeError, ValueError):
        raise ValueError(f"the input is the bytes of {what} in base64") from None
