"""Resolve every axis of a model's inputs, from what the model declares and the matrix says."""

import math
from dataclasses import dataclass
from typing import NoReturn

from harness.errors import suggest
from harness.matrix import limits
from harness.matrix.document import Key
from harness.matrix.inputs import Axis, DeclaredInput, Input
from harness.matrix.models import InputSpec, ModelSpec

BATCH = "batch"
_BATCH_NAMES = ("batch", "batch_size")


class ShapeError(Exception):
    """Each problem has the key that leads to it from the model's entry, and a message."""

    def __init__(self, *problems: tuple[Key, str]) -> None:
        self.problems = problems


@dataclass(frozen=True)
class Shapes:
    inputs: list[Input]  # only the batch, and axes that differ between groups, are still names
    groups: list[tuple[dict[str, int], float]]  # sizes and weight; one empty group is usual
    own_batch: int | None  # the one batch size of a model that has no batch axis

    def dims(self, batch_size: int | None) -> list[dict[str, int]]:
        return [{BATCH: batch_size or 1, **sizes} for sizes, _ in self.groups]


def resolve_shapes(model: ModelSpec, declared: list[DeclaredInput]) -> Shapes:
    names = [each.name for each in declared]
    _refuse_all(
        [
            (["inputs", name], f"the model has no such input; {suggest(name, names)}")
            for name in model.inputs
            if name not in names
        ]
    )
    specs = [model.inputs.get(name, InputSpec()) for name in names]
    shapes = [_overridden(each, spec) for each, spec in zip(declared, specs, strict=True)]
    groups = [(group.dims, group.weight) for group in model.data_shapes or []] or [({}, 1.0)]
    batch_names = _mark_batch(shapes, specs, {*model.sizes, *groups[0][0]})
    groups = [
        ({BATCH if name in batch_names else name: size for name, size in dims.items()}, weight)
        for dims, weight in groups
    ]
    _check_dim_names(model, shapes, batch_names)
    sizes = {BATCH if name in batch_names else name: size for name, size in model.sizes.items()}

    for each, shape in zip(declared, shapes, strict=True):
        _size_from_file(each, shape, sizes, groups[0][0])
        groups = _size_from_images(each, shape, sizes, groups)
    shapes = [[sizes.get(a, a) if isinstance(a, str) else a for a in shape] for shape in shapes]
    _refuse_all(
        [
            (["inputs", name], _unsized(name, shape, unsized))
            for name, shape in zip(names, shapes, strict=True)
            if (unsized := [n for n, a in enumerate(shape) if _is_open(a, groups[0][0])])
        ]
    )
    inputs = [
        Input(declared=each, spec=spec, axes=[axis for axis in shape if axis is not None])
        for each, spec, shape in zip(declared, specs, shapes, strict=True)
    ]
    _check_sizes(inputs, groups)
    return Shapes(inputs, groups, _own_batch(model, inputs, sizes))


def _check_sizes(inputs: list[Input], groups: list[tuple[dict[str, int], float]]) -> None:
    for each in inputs:
        largest = max(math.prod(each.shape({BATCH: 1, **dims})) for dims, _ in groups)
        if largest > limits.TENSOR_ELEMENTS:
            _refuse(each.declared, f"a tensor may hold at most {limits.TENSOR_ELEMENTS:,} elements")


def _refuse_all(problems: list[tuple[Key, str]]) -> None:
    if problems:
        raise ShapeError(*problems)


def _refuse(declared: DeclaredInput, message: str, *key: str) -> NoReturn:
    raise ShapeError((["inputs", declared.name, *key], message))


def _shown(shape: list[Axis]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def _overridden(declared: DeclaredInput, spec: InputSpec) -> list[Axis]:
    if spec.shape is None:
        shape = declared.shape if declared.shape is not None else declared.file_shape
        if shape is None:
            _refuse(declared, "the model gives it no shape; add one, as in `shape: [batch, 16]`")
        return list(shape)
    if declared.shape is not None and len(spec.shape) != len(declared.shape):
        message = f"has {len(spec.shape)} axes, but the model declares {_shown(declared.shape)}"
        _refuse(declared, message, "shape")
    return list(spec.shape)


def _mark_batch(shapes: list[list[Axis]], specs: list[InputSpec], sized: set[str]) -> set[str]:
    """Rename the batch axis to BATCH, and return the names that it had. This is the one guess."""
    inner = {axis for shape in shapes for axis in shape[1:]}
    names = set(_BATCH_NAMES)
    for shape, spec in zip(shapes, specs, strict=True):
        first = shape[0] if shape else 1
        if isinstance(first, int) or spec.shape is not None or set(shape) & set(_BATCH_NAMES):
            continue
        if first is None:
            shape[0] = BATCH
        elif first not in sized and first not in inner:
            names.add(first)
    for shape in shapes:
        shape[:] = [BATCH if axis in names else axis for axis in shape]
    return names


def _check_dim_names(model: ModelSpec, shapes: list[list[Axis]], batch_names: set[str]) -> None:
    known = {axis for shape in shapes for axis in shape if isinstance(axis, str)}
    hint = "name a fixed or unnamed one with `inputs.NAME.shape`"
    given: list[tuple[Key, str]] = [(["dims", name], name) for name in model.dims]
    given += [(["data_shapes", 0, n], n) for g in (model.data_shapes or [])[:1] for n in g.dims]
    _refuse_all(
        [
            (key, f"no such free axis; {suggest(name, sorted(known)) if known else hint}")
            for key, name in given
            if (BATCH if name in batch_names else name) not in known
        ]
    )


def _size_from_file(
    declared: DeclaredInput, shape: list[Axis], sizes: dict[str, int], varied: dict[str, int]
) -> None:
    found = declared.file_shape
    if found is None:
        return
    misfit = f"its data has shape {found}, which does not fit {_shown(shape)}"
    if len(found) != len(shape):
        _refuse(declared, misfit)
    for number, (axis, size) in enumerate(zip(shape, found, strict=True)):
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
    """Where height and width are free, images keep their own sizes: a group a size."""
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
    return [({height: rows, width: columns}, 1.0) for rows, columns in declared.image_sizes]


def _is_open(axis: Axis, sized: dict[str, int]) -> bool:
    return not isinstance(axis, int) and axis != BATCH and axis not in sized


def _unsized(name: str, shape: list[Axis], unsized: list[int]) -> str:
    names = list(dict.fromkeys(shape[number] for number in unsized))
    axes = " and ".join(f"axis {n}" + (f" ({shape[n]})" if shape[n] else "") for n in unsized)
    example = _shown(["SIZE" if n in unsized else axis for n, axis in enumerate(shape)])
    remedy = f"`inputs: {{{name}: {{shape: {example}}}}}`, or pass --shape '{name}={example}'"
    if None not in names:
        entries = ", ".join(f"{axis}: SIZE" for axis in names)
        remedy = f"`dims: {{{entries}}}`, or pass --dim {names[0]}=SIZE"
    return f"no size for {axes} of shape {_shown(shape)}, and none is guessed; add {remedy}"


def _own_batch(model: ModelSpec, inputs: list[Input], sizes: dict[str, int]) -> int | None:
    if any(BATCH in each.axes for each in inputs):
        return None
    if BATCH in sizes:
        return sizes[BATCH]
    first = next((each for each in inputs if each.axes), None)
    if model.op or first is None:
        return 1
    written = (first.spec.shape or first.declared.shape or [None])[0]
    return written if isinstance(written, int) else 1  # a sized name, such as `nodes`, is no batch
