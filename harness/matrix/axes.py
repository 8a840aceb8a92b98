"""Describe a model's inputs, and find which axes are the batch, computed, or a length."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.datamodel import DataModel
from harness.matrix.models import InputSpec, ModelSpec

Axis = int | str | None  # fixed, free and named, or free and unnamed
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.USub: operator.neg,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor, "ceil": math.ceil, "ceiling": math.ceil, "min": min, "max": max,
    "floordiv": operator.floordiv, "mod": operator.mod,
}  # fmt: skip
_MAX_EXPRESSION = 200  # characters
BATCH = "batch"
ALWAYS_BATCH = {"batch", "batch_size"}  # also where `dims` sizes them
# The most reliable come first: beside a `batch` or a `B`, an `N` is something else.
_BATCH_NAMES = (r"(?i)(dynamic|input|n|num)?[-_ ]?batch([-_ ]?(size|dim))?", r"B|bs", r"N")
_GENERIC_NAME = re.compile(  # short for the batch, or made up by an exporter
    r"[bnBN]|bs|.*batch.*|unk_*\d+|[sud]\d+|(.*_)?dim_?\d+|.*dynamic_?(axes|dimension).*",
    re.IGNORECASE,
)
_LENGTH = re.compile(
    r"(seq|in|out|src|tgt|[a-z])?len(s|gths?)?"
    r"|(n|num) ?(frames|samples|tokens|steps|timesteps|words|valid)|valid (frames|tokens|steps)"
)
_NO_LENGTH = re.compile(r"pos|offset|start|index|idx|\bmin\b")
_TIME = re.compile(r"len|seq|time|frame|step|token|sample|phoneme|^[TLS]$", re.IGNORECASE)


class StoredRows(DataModel):
    """Locates one input's raw values for some preprocessed samples of one shape."""

    dims: dict[str, int]  # the sizes that set those samples apart
    shape: list[int]  # the first axis counts them
    file: Path


class DeclaredInput(DataModel):
    """Describes an input as the model declares it. For a PyTorch model, the matrix declares it."""

    name: str
    dtype: str
    shape: list[Axis] | None  # None where even the rank is unknown
    fill: Literal["uniform", "normal", "ones", "zeros", "length"] = "uniform"
    length: Axis = None  # the axis whose length it holds, where that is known
    index_bound: int | None = None  # the rows of the smallest table that it looks up
    text: list[int] = []  # tokens that prompts are cut from
    around_text: tuple[list[int], list[int]] = ([], [])  # a chat template's tokens
    file_shape: list[int] | None = None  # of its `file`, or of a `value` that is a list
    row_axis: int | None = None  # set where its data has several rows to take batches from
    supplied: int = 0  # how many rows its data has
    rows: list[int] = []  # the model's sample of them, ordered by content
    image_sizes: list[tuple[int, int]] = []  # the height and width of each of those
    images_digest: str | None = None
    layout: Literal["nchw", "nhwc"] | None = None  # set where it has `images`
    origin: str | None = None  # in words, where the model's `data` supplies it
    timed: list[StoredRows] = []  # from the model's `data`, for each shape that is timed
    calibration: list[StoredRows] = []  # from it too, and never scored


class Input(DataModel):
    """Describes an input whose every axis is a size, or a name that each group gives a size."""

    declared: DeclaredInput
    spec: InputSpec
    axes: list[int | str]

    def shape(self, dims: dict[str, int]) -> list[int]:
        return [dims[axis] if isinstance(axis, str) else axis for axis in self.axes]


def names_in(axis: object) -> set[str]:
    """Return the axis names in an expression. A size or a plain name has none."""
    tree = _parse_expression(axis)
    nodes = ast.walk(tree) if tree else ()
    return {n.id for n in nodes if isinstance(n, ast.Name) and n.id.lower() not in _FUNCTIONS}


def evaluate(axis: object, sizes: Mapping[str, int]) -> int | None:
    """Evaluate an axis expression, or return None if it is not one or lacks a size."""
    if tree := _parse_expression(axis):
        with suppress(LookupError, ArithmeticError, TypeError):
            return size if (size := math.floor(_evaluate_node(tree, sizes))) >= 0 else None
    return None


def _parse_expression(axis: object) -> ast.expr | None:
    if isinstance(axis, str) and len(axis) <= _MAX_EXPRESSION:
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(axis.strip(), mode="eval").body
            return tree if isinstance(tree, ast.BinOp | ast.Call) else None
    return None


def _evaluate_node(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_evaluate_node(left, sizes), _evaluate_node(right, sizes))
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_evaluate_node(operand, sizes))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name.lower()](*(_evaluate_node(arg, sizes) for arg in arguments))
    raise LookupError(ast.dump(node))


@dataclass(frozen=True)
class BatchAxis:
    shapes: list[list[Axis]]  # by input, with the batch named BATCH
    names: set[str]  # the batch axis's names in the model
    guessed: dict[str, str]  # names that suggest another meaning, each with an input that has it


def find_batch(model: ModelSpec, declared: list[DeclaredInput]) -> BatchAxis:
    """Find the batch axis: one with a usual batch name, or else a dynamic first axis."""
    specs = [model.inputs.get(item.name, InputSpec()) for item in declared]
    shapes = [written_shape(*pair) or [] for pair in zip(declared, specs, strict=True)]
    sized = {*model.dims, *(name for group in model.data_shapes or [] for name in group.dims)}
    # The user's own name for an axis of their file stands for its size there.
    sized |= {str(axis) for spec in specs if spec.file for axis in spec.shape or []}
    for item, shape in zip(declared, shapes, strict=True):  # no batch is empty
        for number, size in enumerate((item.file_shape or [])[: len(shape)]):
            shape[number] = shape[number] if size else 0
    named = {axis for shape in shapes for axis in shape if isinstance(axis, str)}
    free = named - (sized - ALWAYS_BATCH)
    usual = ({name for name in free if re.fullmatch(pattern, name)} for pattern in _BATCH_NAMES)
    names = ALWAYS_BATCH | next(filter(None, usual), set())
    certain, guessed = set(names), dict[str, str]()
    inner = {axis for shape in shapes for axis in shape[1:]}
    for item, spec, shape in zip(declared, specs, shapes, strict=True):
        first = shape[0] if shape else 1
        if isinstance(first, int) or spec.shape is not None or certain.intersection(shape):
            continue
        if first is None:
            shape[0] = BATCH
        elif first in free - inner and not names_in(first) & (named | sized):
            names.add(first)
            guessed |= {} if _GENERIC_NAME.fullmatch(first) else {first: item.name}
    marked = [[BATCH if axis in names else axis for axis in shape] for shape in shapes]
    return BatchAxis(marked, names, guessed)


def written_shape(declared: DeclaredInput, spec: InputSpec) -> list[Axis] | None:
    """Return the shape from the matrix, or else from the model, or else from the data."""
    shapes = (spec.shape, declared.shape, declared.file_shape)
    return next(([*shape] for shape in shapes if shape is not None), None)


def holds_length(declared: DeclaredInput) -> bool:
    """Return whether an input is a sequence length, by its use in the graph or its name."""
    name = " ".join(_words(declared.name))
    named = re.search(rf"\b({_LENGTH.pattern})\b", name) and "int" in declared.dtype
    one_per_row = all(size == 1 for size in (declared.shape or [])[1:])
    return bool(declared.fill == "length" or named) and one_per_row and not _NO_LENGTH.search(name)


def measured_axis(item: Input, inputs: list[Input]) -> tuple[int | str | None, str | None]:
    """Find the axis whose length an input holds, with a description if it is a guess."""
    axes = list(_candidate_axes(inputs))
    for wanted in (item.declared.length, item.declared.name):
        for other, number in axes:
            shapes = (other.declared.shape, other.spec.shape)
            if wanted and any(shape and shape[number] == wanted for shape in shapes):
                return other.axes[number], None
    if isinstance(item.declared.length, int):
        return item.declared.length, None
    if not axes:
        return None, None

    def likelihood(axis: tuple[Input, int]) -> tuple[object, ...]:
        other, number = axis
        written = (written_shape(other.declared, other.spec) or [])[number]
        size = other.axes[number]
        return (
            len(_stem(other.declared.name) & _stem(item.declared.name)),
            not isinstance(written, int),  # it is free, as a length is
            bool(_TIME.search(str(written))),
            len(other.axes) > 1,
            (inputs.index(other) - inputs.index(item)) % len(inputs),  # the nearest before it
            size if isinstance(size, int) else 0,
        )

    other, number = max(axes, key=likelihood)
    return other.axes[number], f"axis {number} of {other.declared.name}"


def _candidate_axes(inputs: list[Input]) -> Iterator[tuple[Input, int]]:
    for item in inputs:
        if item.declared.fill != "length":
            yield from ((item, n) for n, axis in enumerate(item.axes) if axis not in (BATCH, 1))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _stem(name: str) -> set[str]:
    return {word.removesuffix("s") for word in _words(name) if not _LENGTH.fullmatch(word)}
