"""Resolve every axis of a model's inputs, from what the model declares and the matrix says."""

import json
import math
import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn

from harness.errors import has_flags, suggest
from harness.matrix import limits
from harness.matrix.axes import (
    BATCH,
    Axis,
    BatchAxis,
    DeclaredInput,
    Input,
    evaluate,
    find_batch,
    measured_axis,
    names_in,
    written_shape,
)
from harness.matrix.document import Key
from harness.matrix.models import InputSpec, ModelSpec


class ShapeError(Exception):
    """Lists problems, each as its key path within the model's entry and a message."""

    def __init__(self, *problems: tuple[Key, str]) -> None:
        self.problems = problems


@dataclass(frozen=True)
class Shapes:
    inputs: list[Input]  # only the batch, and axes that differ between groups, are still names
    groups: list[tuple[dict[str, int], float]]  # sizes and weight; one empty group is usual
    own_batch: int | None  # the one batch size of a model that has no batch axis
    batch: BatchAxis
    constants: dict[str, int]  # the sizes that are the same in every group
    notes: list[str] = field(default_factory=list)  # what was guessed

    def dims(self, batch_size: int | None) -> list[dict[str, int]]:
        """Return, for each group, the size of every axis that is still a name."""
        return [self._dims({BATCH: batch_size or 1, **sizes}) for sizes, _ in self.groups]

    def _dims(self, sizes: dict[str, int]) -> dict[str, int]:
        known = self.constants | sizes | dict.fromkeys(self.batch.names, sizes[BATCH])
        derived = {
            a
            for model_input in self.inputs
            for a in model_input.axes
            if names_in(a) and a not in sizes
        }
        return sizes | {str(axis): evaluate(axis, known) or 0 for axis in sorted(derived)}


def resolve_shapes(model: ModelSpec, declared: list[DeclaredInput]) -> Shapes:
    """Resolve all axes, or raise ShapeError for one with no size. Only the batch is guessed."""
    _check_inputs(model, declared)
    batch = find_batch(model, declared)
    _check_dims(model, batch)

    def with_batch(dims: dict[str, int]) -> dict[str, int]:
        return {BATCH if name in batch.names else name: size for name, size in dims.items()}

    sizes, shapes = with_batch(model.sizes), [list(shape) for shape in batch.shapes]
    groups = [(with_batch(g.dims), g.weight) for g in model.data_shapes or []] or [({}, 1.0)]
    for model_input, shape in zip(declared, shapes, strict=True):
        _size_from_file(model_input, shape, sizes, groups[0][0])
        groups = _size_from_images(model_input, shape, sizes, groups)
    constants = sizes | (dict.fromkeys(batch.names, sizes[BATCH]) if BATCH in sizes else {})
    shapes = [[_sized(axis, constants, groups[0][0]) for axis in shape] for shape in shapes]
    _check_sized(declared, shapes, dict.fromkeys(batch.names, 1) | constants | groups[0][0])
    inputs = [
        Input(
            declared=model_input,
            spec=model.inputs.get(model_input.name, InputSpec()),
            axes=[axis for axis in shape if axis is not None],
        )
        for model_input, shape in zip(declared, shapes, strict=True)
    ]
    notes = [note for model_input in inputs if (note := _resolve_meaning(model_input, inputs))]
    resolved = Shapes(inputs, groups, _own_batch(model, inputs, sizes), batch, constants, notes)
    for item in inputs:
        if max(math.prod(item.shape(dims)) for dims in resolved.dims(1)) > limits.TENSOR_ELEMENTS:
            _refuse(item.declared, f"a tensor may hold at most {limits.TENSOR_ELEMENTS:,} elements")
    return resolved


def guessed_axes(shapes: Shapes) -> list[tuple[str, str]]:
    """List a message and a remedy for each axis taken for the batch only because it is first."""
    declared = {
        model_input.declared.name: model_input.declared.shape or [] for model_input in shapes.inputs
    }
    return [
        (
            f"the axis {axis} of {name} was taken for the batch, because it comes first",
            f"if it is something else, {_dims_remedy([axis])}; if it is the batch, "
            + _shape_remedy(name, [BATCH, *declared[name][1:]]),
        )
        for axis, name in shapes.batch.guessed.items()
    ]


def _sized(axis: Axis, constants: dict[str, int], varied: dict[str, int]) -> Axis:
    if not isinstance(axis, str) or axis in varied:
        return axis
    size = constants.get(axis, evaluate(axis, constants))
    return axis if size is None else size


def _resolve_meaning(item: Input, inputs: list[Input]) -> str | None:
    """Give a length its axis. Returns what had to be guessed about an integer input."""
    declared, advice = item.declared, "give it a `value` or a `range` if that is wrong"
    if item.spec.has_values or declared.timed:
        return None
    if "int" not in declared.dtype:
        is_setting = (
            inputs[1:]
            and len(item.axes) < 2
            and all(isinstance(a, int) and a <= 8 for a in item.axes)
        )
        return (
            f"{declared.name}: it may be a setting, and its values are random; {advice}"
            if is_setting and declared.fill not in ("ones", "zeros")
            else None
        )
    if declared.fill == "length":
        length, guess = measured_axis(item, inputs)
        item.declared = declared.replace(length=length)
        if length is not None:
            return guess and f"{declared.name}: guessed to hold the length of {guess}; {advice}"
    if declared.index_bound or declared.fill in ("ones", "zeros"):
        return None
    return f"{declared.name}: its meaning is unknown, so its values are guessed: 0 or 1; {advice}"


def _check_inputs(model: ModelSpec, declared: list[DeclaredInput]) -> None:
    names = [model_input.name for model_input in declared]
    _refuse_all(
        [
            (["inputs", name], f"the model has no such input; {suggest(name, names)}")
            for name in model.inputs
            if name not in names
        ]
    )
    for model_input in declared:
        spec = model.inputs.get(model_input.name, InputSpec())
        if written_shape(model_input, spec) is None:
            _refuse(model_input, "the model gives it no shape; add one, as in `shape: [batch, 16]`")
        if (
            spec.shape is not None
            and model_input.shape is not None
            and len(spec.shape) != len(model_input.shape)
        ):
            message = (
                f"has {len(spec.shape)} axes, but the model declares {_shown(model_input.shape)}"
            )
            _refuse(model_input, message, "shape")


def _refuse_all(problems: list[tuple[Key, str]]) -> None:
    if problems:
        raise ShapeError(*problems)


def _refuse(declared: DeclaredInput, message: str, *key: str) -> NoReturn:
    raise ShapeError((["inputs", declared.name, *key], message))


def _shown(shape: list[Axis]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def _check_dims(model: ModelSpec, batch: BatchAxis) -> None:
    known = {axis for shape in batch.shapes for axis in shape if isinstance(axis, str)}
    known |= {name for axis in known for name in names_in(axis)}
    hint = "name a fixed or unnamed one with `inputs.NAME.shape`"
    given: list[tuple[Key, str, int]] = [(["dims", n], n, size) for n, size in model.sizes.items()]
    for number, group in enumerate(model.data_shapes or []):
        given += [(["data_shapes", number, n], n, size) for n, size in group.dims.items()]
    problems: dict[str, tuple[Key, str]] = {}
    for key, name, size in given:
        if (BATCH if name in batch.names else name) not in known:
            problem = f"no such free axis; {suggest(name, sorted(known)) if known else hint}"
            problems.setdefault(name, (key, problem))
        elif name in batch.names and not size:
            problems.setdefault(name, (key, "a batch holds at least 1"))
    _refuse_all(list(problems.values()))


def _check_sized(
    declared: list[DeclaredInput], shapes: list[list[Axis]], sizes: dict[str, int]
) -> None:
    """Refuse axes that have no size, without also reporting the expressions that use them."""
    unsized = {a for shape in shapes for a in shape if isinstance(a, str) and a not in sizes}
    derived = {a for a in unsized if evaluate(a, sizes) is not None or names_in(a) & unsized}
    missing = sorted(unsized - derived)
    _refuse_all(
        [
            (["inputs", model_input.name], _unsized(model_input.name, shape, open_axes, missing))
            for model_input, shape in zip(declared, shapes, strict=True)
            if (open_axes := [n for n, axis in enumerate(shape) if axis is None or axis in missing])
        ]
    )


def _size_from_file(
    declared: DeclaredInput, shape: list[Axis], sizes: dict[str, int], varied: dict[str, int]
) -> None:
    file_shape = declared.file_shape
    if file_shape is None:
        return
    misfit = f"its data has shape {file_shape}, which does not fit {_shown(shape)}"
    if len(file_shape) != len(shape):
        _refuse(declared, misfit)
    for number, (axis, size) in enumerate(zip(shape, file_shape, strict=True)):
        if axis is None:
            shape[number] = size
        elif axis in varied and axis != BATCH:
            _refuse(declared, f"its data has one size, but `data_shapes` varies {axis}")
        elif axis != BATCH and size != (
            axis if isinstance(axis, int) else sizes.setdefault(axis, size)
        ):
            _refuse(
                declared,
                misfit + (f" with {axis} = {sizes[axis]}" if isinstance(axis, str) else ""),
            )


def _size_from_images(
    declared: DeclaredInput,
    shape: list[Axis],
    sizes: dict[str, int],
    groups: list[tuple[dict[str, int], float]],
) -> list[tuple[dict[str, int], float]]:
    """Make a group of each image size, weighted by its count, if height and width are free."""
    if not declared.layout or len(shape) < 3:
        return groups
    first = len(shape) - (2 if declared.layout == "nchw" else 3)
    axes = shape[first : first + 2]
    if not all(_is_open(axis, sizes | groups[0][0]) for axis in axes):
        return groups
    if groups[0][0]:
        _refuse(declared, "images of their own sizes cannot be combined with other varying axes")
    height, width = str(axes[0] or "height"), str(axes[1] or "width")
    if height == width:
        _refuse(declared, f"height and width are both {height}; size it with `dims`")
    shape[first : first + 2] = [height, width]
    counts = sorted(Counter(declared.image_sizes).items())
    return [({height: rows, width: columns}, count) for (rows, columns), count in counts]


def _is_open(axis: Axis, sized: dict[str, int]) -> bool:
    return not isinstance(axis, int) and axis != BATCH and axis not in sized


def _unsized(name: str, shape: list[Axis], unsized: list[int], missing: list[str]) -> str:
    axes = " and ".join(f"axis {n}" + (f" ({shape[n]})" if shape[n] else "") for n in unsized)
    remedy = _dims_remedy(missing)
    if any(shape[number] is None for number in unsized):
        remedy = _shape_remedy(name, ["SIZE" if n in unsized else a for n, a in enumerate(shape)])
    return f"no size for {axes} of shape {_shown(shape)}, and none is guessed; {remedy}"


def _dims_remedy(names: list[str]) -> str:
    entries = ", ".join(f"{_in_yaml(name)}: SIZE" for name in names)
    flags = " ".join(f"--dim {shlex.quote(f'{name}=SIZE')}" for name in names)
    return f"add `dims: {{{entries}}}`" + (f", or pass {flags}" if has_flags() else "")


def _shape_remedy(name: str, shape: list[Axis]) -> str:
    shown = _shown([_in_yaml(axis) if isinstance(axis, str) else axis for axis in shape])
    flag = shlex.quote(f"{name}={_shown(shape)}")
    entry = f"`inputs: {{{_in_yaml(name)}: {{shape: {shown}}}}}`"
    return f"add {entry}, or pass --shape {flag}" if has_flags() else f"add {entry}"


def _in_yaml(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name, ensure_ascii=False)


def _own_batch(model: ModelSpec, inputs: list[Input], sizes: dict[str, int]) -> int | None:
    if any(BATCH in model_input.axes for model_input in inputs):
        return None
    if BATCH in sizes:
        return sizes[BATCH]
    first = next((model_input for model_input in inputs if model_input.axes), None)
    if model.op or first is None:
        return 1
    written = (first.spec.shape or first.declared.shape or [None])[0]
    return max(1, written) if isinstance(written, int) else 1  # a name, as `nodes`, is no batch
