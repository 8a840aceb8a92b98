"""Take arrays as a model's inputs."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.preprocessing import from_base64, to_base64

_MOST_BYTES = 2**30  # of a request's arrays, once they are unpacked


def preprocessor(kind: str, folder: Path) -> Callable[[Any], Any]:
    return lambda arrays: arrays


def decode(sample: Any) -> tuple[Any]:
    """Load an .npy or .npz file. An array, or arrays by name, stay as they are."""
    if not isinstance(sample, str | Path | io.BytesIO):
        return (sample,)
    try:
        loaded = np.load(sample)
        return (dict(loaded) if hasattr(loaded, "keys") else loaded,)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            "this model takes arrays, and that is no .npy or .npz file of them"
        ) from None


def as_request(arrays: dict[str, Any]) -> str:
    plain: dict[str, Any] = {
        name: np.asarray(array, str if np.asarray(array).dtype == object else None)
        for name, array in arrays.items()
    }
    np.savez(file := io.BytesIO(), **plain)
    return to_base64(file.getvalue())


def from_request(given: Any) -> tuple[Any]:
    """Read nested lists, such lists by input, or an .npy or .npz file."""
    if isinstance(given, dict):
        return ({name: np.asarray(values) for name, values in given.items()},)
    if not isinstance(given, str):
        return (np.asarray(given),)
    if zipfile.is_zipfile(file := from_base64(given, "an .npy or .npz file")):
        size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
        if size > _MOST_BYTES:
            raise ValueError(f"the arrays take {size:,} bytes, and the limit is {_MOST_BYTES:,}")
    file.seek(0)
    return (file,)
