"""Find the batch among a model's axes."""

import re
from dataclasses import dataclass

from harness.matrix.expressions import names_in
from harness.matrix.inputs import Axis, DeclaredInput
from harness.matrix.models import InputSpec, ModelSpec

BATCH = "batch"
ALWAYS_BATCH = {"batch", "batch_size"}  # also where `dims` sizes them
# The surest first: beside a `batch` or a `B`, an `N` counts something else.
_USUAL = (r"(?i)(dynamic|input|n|num)?[-_ ]?batch([-_ ]?(size|dim))?", r"B|bs", r"N")
_MEANINGLESS = re.compile(  # short for the batch, or made up by an exporter
    r"[bnBN]|bs|.*batch.*|unk_*\d+|[sud]\d+|(.*_)?dim_?\d+|.*dynamic_?(axes|dimension).*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class BatchAxis:
    shapes: list[list[Axis]]  # by input, with the batch named BATCH
    names: set[str]  # that it goes by in the model
    guessed: dict[str, str]  # names that suggest another meaning, each with an input that has it


def find_batch(model: ModelSpec, declared: list[DeclaredInput]) -> BatchAxis:
    """An axis with a batch's usual name is the batch. Failing that, a free first axis is."""
    specs = [model.inputs.get(each.name, InputSpec()) for each in declared]
    shapes = [written_shape(*pair) or [] for pair in zip(declared, specs, strict=True)]
    sized = {*model.dims, *(name for group in model.data_shapes or [] for name in group.dims)}
    # The user's own name for an axis of their file stands for its size there.
    sized |= {str(axis) for spec in specs if spec.file for axis in spec.shape or []}
    for each, shape in zip(declared, shapes, strict=True):  # no batch is empty
        for number, size in enumerate((each.file_shape or [])[: len(shape)]):
            shape[number] = shape[number] if size else 0
    named = {axis for shape in shapes for axis in shape if isinstance(axis, str)}
    free = named - (sized - ALWAYS_BATCH)
    usual = ({name for name in free if re.fullmatch(pattern, name)} for pattern in _USUAL)
    names = ALWAYS_BATCH | next(filter(None, usual), set())
    certain, guessed = set(names), dict[str, str]()
    inner = {axis for shape in shapes for axis in shape[1:]}
    for each, spec, shape in zip(declared, specs, shapes, strict=True):
        first = shape[0] if shape else 1
        if isinstance(first, int) or spec.shape is not None or certain.intersection(shape):
            continue
        if first is None:
            shape[0] = BATCH
        elif first in free - inner and not names_in(first) & (named | sized):
            names.add(first)
            guessed |= {} if _MEANINGLESS.fullmatch(first) else {first: each.name}
    marked = [[BATCH if axis in names else axis for axis in shape] for shape in shapes]
    return BatchAxis(marked, names, guessed)


def written_shape(declared: DeclaredInput, spec: InputSpec) -> list[Axis] | None:
    """The matrix's, else the model's, else that of its data."""
    shapes = (spec.shape, declared.shape, declared.file_shape)
    return next(([*shape] for shape in shapes if shape is not None), None)
