"""Check the matrix's settings for an input against what the model declares."""

from harness.inputs import data
from harness.matrix.inputs import DeclaredInput
from harness.matrix.models import InputSpec, ModelSpec
from harness.protocol.failures import InvalidError

_NAMES_SHOWN = 3


def complete(inputs: list[DeclaredInput], model: ModelSpec) -> list[str]:
    """Fill in what each input's name and data files tell. Returns notes for the results."""
    notes = []
    for declared in inputs:
        spec = model.inputs.get(declared.name, InputSpec())
        if "mask" in declared.name.lower():
            # PyTorch's padding masks mark what to ignore, and all ones would leave nothing.
            declared.fill = "zeros" if "key_padding" in declared.name.lower() else "ones"
        if spec.dtype and spec.dtype != declared.dtype:
            problem = f"the model takes {declared.dtype} here, not {spec.dtype}"
            raise InvalidError(problem, "inputs", declared.name, "dtype")
        if spec.range:
            data.check_range(*spec.range, declared.dtype, declared.name)
        if spec.shape is None or declared.shape is None or len(spec.shape) == len(declared.shape):
            _add_values(declared, spec)  # a wrong rank is the orchestrator's to report
            notes += _add_images(declared, spec)
    return notes


def _add_values(declared: DeclaredInput, spec: InputSpec) -> None:
    array = data.given(declared.name, spec)
    if array is None:
        return
    data.cast(array, declared.dtype, declared.name, "file" if spec.file else "value")
    if spec.file or array.ndim:
        shape = declared.shape if spec.shape is None else spec.shape
        axis = data.batch_axis(spec, shape or [])
        if shape is not None:
            array = data.as_rows(array, declared.name, spec, shape, axis)
        declared.file_shape = list(array.shape)
        if spec.file and shape and shape[1:] and isinstance(batch := shape[axis], int):
            declared.file_shape[axis] = batch  # a fixed batch takes rows as a free one does


def _add_images(declared: DeclaredInput, spec: InputSpec) -> list[str]:
    if not spec.images:
        return []
    from harness.inputs import images

    name = declared.name
    if data.kind(data.numpy_type(declared.dtype)) not in ("float", "integer"):
        raise InvalidError(f"images cannot fill a {declared.dtype} input", "inputs", name, "images")
    declared.layout = images.layout_of(name, spec, spec.shape or declared.shape)
    pictures, others = images.find(name, spec.images)
    declared.image_sizes = sorted({picture.size for picture in pictures})
    if not others:
        return []
    more = f" and {len(others) - _NAMES_SHOWN} more" if others[_NAMES_SHOWN:] else ""
    return [f"{name}: passed over what is not an image: {', '.join(others[:_NAMES_SHOWN])}{more}"]
