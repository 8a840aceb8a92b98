"""Integer inputs that hold the length of another input's axis. Left at 0 or 1, no work is timed."""

import re
from collections.abc import Iterator

from harness.matrix.batch_axis import BATCH, written_shape
from harness.matrix.inputs import DeclaredInput, Input

_LENGTH = re.compile(
    r"(seq|in|out|src|tgt|[a-z])?len(s|gths?)?"
    r"|(n|num) ?(frames|samples|tokens|steps|timesteps|words|valid)|valid (frames|tokens|steps)"
)
_NO_LENGTH = re.compile(r"pos|offset|start|index|idx|\bmin\b")
_TIME = re.compile(r"len|seq|time|frame|step|token|sample|phoneme|^[TLS]$", re.IGNORECASE)


def holds_length(declared: DeclaredInput) -> bool:
    """By what it feeds, which its format has marked, or by its name."""
    name = " ".join(_words(declared.name))
    named = re.search(rf"\b({_LENGTH.pattern})\b", name) and "int" in declared.dtype
    one_a_row = all(size == 1 for size in (declared.shape or [])[1:])
    return bool(declared.fill == "length" or named) and one_a_row and not _NO_LENGTH.search(name)


def measured_axis(item: Input, inputs: list[Input]) -> tuple[int | str | None, str | None]:
    """The size or name of the axis, and, where that is a guess, which axis it is in words."""
    axes = list(_axes(inputs))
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
        written, size = (
            (written_shape(other.declared, other.spec) or [])[number],
            other.axes[number],
        )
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


def _axes(inputs: list[Input]) -> Iterator[tuple[Input, int]]:
    for each in inputs:
        if each.declared.fill != "length":
            yield from ((each, at) for at, axis in enumerate(each.axes) if axis not in (BATCH, 1))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _stem(name: str) -> set[str]:
    return {word.removesuffix("s") for word in _words(name) if not _LENGTH.fullmatch(word)}
