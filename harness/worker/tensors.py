"""Store tensors as raw little-endian numbers in row-major order, or a JSON list of strings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.protocol.tensors import Array, Inputs


def read(tensor: Mapping[str, Any]) -> Array:
    path = Path(tensor["file"])
    if tensor["dtype"] == "string":
        strings = json.loads(path.read_text(encoding="utf-8"))
        return np.array(strings, dtype=object).reshape(tensor["shape"])
    # NumPy has no bfloat16: such a tensor travels as its bits, and the backend names the type.
    stored = "uint16" if tensor["dtype"] == "bfloat16" else tensor["dtype"]
    return np.fromfile(path, np.dtype(stored).newbyteorder("<")).reshape(tensor["shape"])


def read_group(group: list[dict[str, Any]]) -> Inputs:
    return {tensor["name"]: read(tensor) for tensor in group}


def write(name: str, array: Array, path: Path) -> dict[str, Any]:
    """Write a tensor and return its description, whose `file` is relative to its folder."""
    if array.dtype.kind in "OUS":
        dtype = "string"
        path.write_text(json.dumps(array.astype(str).ravel().tolist()), encoding="utf-8")
    else:
        dtype = array.dtype.name
        array.tofile(path)
    return {"name": name, "dtype": dtype, "shape": list(array.shape), "file": path.name}


def widen_bfloat16(bits: Array) -> Array:
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
