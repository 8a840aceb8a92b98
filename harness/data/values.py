"""The user's own input values: `file`, `value` and `range`, checked against the input's type."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import suggest
from harness.matrix.axes import Axis
from harness.matrix.models import InputSpec
from harness.protocol.failures import InvalidError, one_line
from harness.protocol.tensors import Array

_KINDS = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}
_KINDS |= dict.fromkeys("OUS", "string")


def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # takes a second, so only where it is needed

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(object if dtype == "string" else dtype)


def kind(dtype: np.dtype[Any]) -> str:
    """Return float, integer, bool or string, or else the type's name."""
    return "float" if dtype.name == "bfloat16" else _KINDS.get(dtype.kind, dtype.name)


def spell(shape: Sequence[Axis]) -> str:
    return "[" + ", ".join("?" if axis is None else str(axis) for axis in shape) + "]"


def given(name: str, spec: InputSpec) -> Array | None:
    """Load an input's `file` or `value` without casting it. A .npy file is memory-mapped."""
    if spec.file:
        return _read(spec.file, name)
    if spec.value is None:
        return None
    try:
        array = np.array(spec.value)
    except ValueError:
        raise InvalidError("its rows differ in length", "inputs", name, "value") from None
    if array.dtype == object or not array.size:
        raise InvalidError("expected a number, a string or a list of them", "inputs", name, "value")
    return array


def _read(path: Path, name: str) -> Array:
    key = ("inputs", name, "file")
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".pb"):
        hint = "; for pictures use `images`" if suffix in ("", ".png", ".jpg", ".jpeg") else ""
        raise InvalidError(f"{path.name} is not a .npy, .npz or ONNX .pb file{hint}", *key)
    try:
        stored = _read_tensor_proto(path) if suffix == ".pb" else np.load(path, mmap_mode="r")
        array = stored if isinstance(stored, np.ndarray) else _read_npz_member(stored, path, name)
    except InvalidError:
        raise
    except Exception as error:  # each format has its own ways to be damaged
        cause = one_line(error)
        if "pickle" in cause or "Python objects" in cause:
            cause = "it is no plain array (pickled objects are never loaded); write it with np.save"
        raise InvalidError(f"cannot read {path.name}: {cause}", *key) from error
    return array


def _read_npz_member(archive: Any, path: Path, name: str) -> Array:
    with archive:
        if name not in archive.files and len(archive.files) != 1:
            problem = f"{path.name} has no array '{name}'; {suggest(name, archive.files)}"
            raise InvalidError(problem, "inputs", name, "file")
        return np.asarray(archive[name if name in archive.files else archive.files[0]])


def _read_tensor_proto(path: Path) -> Array:
    import onnx

    tensor = onnx.load_tensor(path, format="protobuf")
    if not tensor.data_type or tensor.external_data:
        raise ValueError("it is not a self-contained ONNX TensorProto")
    return np.asarray(onnx.numpy_helper.to_array(tensor))


def cast(array: Array, dtype: str, name: str, setting: str) -> Array:
    """Convert within a kind, and never so that a value wraps around or overflows."""
    target = numpy_type(dtype)
    have, want = kind(array.dtype), kind(target)
    if setting == "value":  # YAML is loosely typed: 1 may mean 1.0, and 1e-3 is text
        array = _coerce(array, want)
        have = kind(array.dtype)
    if have != want:
        stored = have if have == "string" or setting == "value" else array.dtype.name
        problem = f"it holds {stored} values, and the input takes {dtype}"
        raise InvalidError(problem, "inputs", name, setting)
    if want == "string":
        text = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
        return text.astype(object)
    if want != "bool" and array.dtype != target:
        finite = array[np.isfinite(array)]
        if finite.size:
            _check_fit(finite.min().item(), finite.max().item(), dtype, name, setting)
    return array.astype(target, copy=False)


def _coerce(array: Array, want: str) -> Array:
    have = kind(array.dtype)
    if want == "float" and have in ("integer", "string"):
        try:
            return array.astype(np.float64)
        except ValueError:
            return array
    if want == "bool" and have == "integer" and np.isin(array, (0, 1)).all():
        return array.astype(bool)
    return array


def check_range(low: float, high: float, dtype: str, name: str) -> None:
    key = ("inputs", name, "range")
    match kind(numpy_type(dtype)):
        case "float":
            _check_fit(low, high, dtype, name, "range")
        case "integer" if low != int(low) or high != int(high):
            raise InvalidError(f"the input takes {dtype}, so give whole numbers", *key)
        case "integer":
            _check_fit(low, high - 1, dtype, name, "range")
        case _:
            raise InvalidError(f"a {dtype} input has no range; give a `value` or a `file`", *key)


def _check_fit(low: float, high: float, dtype: str, name: str, setting: str) -> None:
    target = numpy_type(dtype)
    ranged = np.dtype(np.float32) if dtype == "bfloat16" else target  # they share an exponent
    limits = np.finfo(ranged) if kind(target) == "float" else np.iinfo(target)
    least, most = (int(limits.min), int(limits.max))
    if low < least or high > most:
        problem = f"{low} to {high} does not fit {dtype}, which holds {least:.6g} to {most:.6g}"
        raise InvalidError(problem, "inputs", name, setting)


def take(rows: Array, indices: Array, axis: int) -> Array:
    """Select rows. A mapped file is mapped again, so that its pages are released afterwards."""
    if isinstance(rows, np.memmap) and rows.filename:
        rows = np.load(rows.filename, mmap_mode="r")
    return np.moveaxis(np.moveaxis(np.asarray(rows), axis, 0)[indices], 0, axis)


def as_rows(array: Array, name: str, spec: InputSpec, shape: Sequence[Axis], axis: int) -> Array:
    """Give an array the input's rank: a sample without a batch axis becomes one row."""
    if not shape and array.size == 1:
        return array.reshape(())
    rows = np.expand_dims(np.asarray(array), axis) if array.ndim == len(shape) - 1 else array
    if rows.ndim != len(shape) or any(
        isinstance(size, int) and size != rows.shape[index] and index != axis
        for index, size in enumerate(shape)
    ):
        problem = f"it has the shape {spell(array.shape)}, and the input takes {spell(shape)}"
        raise InvalidError(problem, "inputs", name, "file" if spec.file else "value")
    return rows
