"""Check the matrix's settings for an input against what the model declares."""

from typing import TYPE_CHECKING

import numpy as np

from harness import digests
from harness.data import values as data
from harness.data.sampling import RowSource, by_content
from harness.matrix import limits
from harness.matrix.axes import ALWAYS_BATCH, BATCH, Axis, DeclaredInput, find_batch, holds_length
from harness.matrix.models import InputSpec, ModelSpec
from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array

if TYPE_CHECKING:
    from harness.data.images import Folder

_NAMES_SHOWN = 3


def complete(inputs: list[DeclaredInput], model: ModelSpec) -> list[str]:
    """Complete the inputs from their names and data files. Return notes for the results."""
    sources: list[RowSource] = []
    folders: dict[str, Folder] = {}
    for declared, shape in zip(inputs, find_batch(model, inputs).shapes, strict=True):
        spec = model.inputs.get(declared.name, InputSpec())
        choose_fill(declared)
        if spec.dtype and spec.dtype != declared.dtype:
            problem = f"the model takes {declared.dtype} here, not {spec.dtype}"
            raise InvalidError(problem, "inputs", declared.name, "dtype")
        if spec.range:
            data.check_range(*spec.range, declared.dtype, declared.name)
        if spec.shape is not None and declared.shape and len(spec.shape) != len(declared.shape):
            continue  # the orchestrator reports it
        if spec.images:
            folders[declared.name] = _add_images(declared, spec)
            sources.append(folders[declared.name].rows())
        elif source := _add_values(declared, spec, shape):
            sources.append(source)
    if sources:
        _add_sample(inputs, by_content(sources), folders)
    return [note for name, folder in folders.items() if (note := _skipped_files_note(name, folder))]


def choose_fill(declared: DeclaredInput) -> None:
    """Choose the values that fill an input when the matrix gives none."""
    name = declared.name.lower()
    if holds_length(declared):
        declared.fill = "length"
    elif "mask" in name:
        # PyTorch's padding masks mark what to ignore, and all ones would leave nothing.
        declared.fill = "zeros" if "key_padding" in name else "ones"
    elif declared.fill == "length":
        declared.fill = "uniform"


def _add_values(declared: DeclaredInput, spec: InputSpec, axes: list[Axis]) -> RowSource | None:
    """Attach an input's `file` or `value`, casting it now so that bad values fail early."""
    array, setting = data.given(declared.name, spec), "file" if spec.file else "value"
    if array is None:
        return None
    axis = axes.index(BATCH) if BATCH in axes else 0
    shape = declared.shape if spec.shape is None else spec.shape
    if spec.file or array.ndim:
        array = array if shape is None else data.as_rows(array, declared.name, spec, shape, axis)
        declared.file_shape = list(array.shape)
        declared.supplied = array.shape[axis] if array.ndim else 1
        if shape and not declared.supplied and shape[axis] in ALWAYS_BATCH:
            raise InvalidError("it holds no rows", "inputs", declared.name, setting)
    # A fixed batch takes rows as a free one does. Any other first axis belongs to one sample.
    fixed = axes[axis] if spec.file and axes[1:] and isinstance(axes[axis], int) else None
    if declared.file_shape and declared.supplied and isinstance(fixed, int):
        declared.file_shape[axis] = fixed
    batch_rows = fixed if isinstance(fixed, int) else 1 if BATCH in axes else declared.supplied
    if declared.supplied <= batch_rows:
        data.cast(array, declared.dtype, declared.name, setting)
        return None
    declared.row_axis = axis

    def read(numbers: Array) -> Array:
        rows = np.moveaxis(data.take(array, numbers, axis), axis, 0)
        return data.cast(rows, declared.dtype, declared.name, setting)

    return RowSource(declared.supplied, array.size // declared.supplied, read)


def _add_images(declared: DeclaredInput, spec: InputSpec) -> "Folder":
    from harness.data import images

    name = declared.name
    if data.kind(data.numpy_type(declared.dtype)) not in ("float", "integer"):
        raise InvalidError(f"images cannot fill a {declared.dtype} input", "inputs", name, "images")
    declared.layout = images.layout_of(name, spec, spec.shape or declared.shape)
    assert spec.images
    folder = images.Folder(name, spec.images)
    declared.row_axis, declared.supplied = 0, len(folder.pictures)
    declared.images_digest = digests.of_values(folder.digests)
    return folder


def _add_sample(inputs: list[DeclaredInput], rows: list[int], folders: dict[str, "Folder"]) -> None:
    sample: list[int] = []
    for row in rows:
        if len(sample) < limits.CHECKED_ROWS and all(f.decodes(row) for f in folders.values()):
            sample.append(row)
    for declared in inputs:
        declared.rows = sample if declared.row_axis is not None else []
        if folder := folders.get(declared.name):
            if not sample:
                problem = f"cannot decode {folder.passed_over[-1]}"
                raise InvalidError(problem, "inputs", declared.name, "images")
            declared.image_sizes = [folder.picture(row).size for row in sample]


def _skipped_files_note(name: str, folder: "Folder") -> str | None:
    others = sorted(set(folder.passed_over))
    more = f" and {len(others) - _NAMES_SHOWN} more" if others[_NAMES_SHOWN:] else ""
    listed = ", ".join(others[:_NAMES_SHOWN]) + more
    return f"{name}: passed over what cannot be read as an image: {listed}" if others else None
