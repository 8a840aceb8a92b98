"""Helpers for describing a model of any format: its files, its precision and its inputs."""

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from harness import digests
from harness.build.requests import Describe, Description
from harness.data import declarations
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import InvalidError

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16"}


def check_present(path: Path, key: str) -> bytes:
    """Check that a model file is readable and not a placeholder, and return its first bytes."""
    if path.is_dir():
        raise InvalidError(f"{path.name} is a folder; name the file in it", key)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InvalidError(f"cannot read {path.name}: {error.strerror}", key) from error
    if not start:
        raise InvalidError(f"{path.name} is empty; export or download it again", key)
    if start.startswith(b"version https://git-lfs"):
        raise InvalidError(f"{path.name} is a Git LFS pointer; fetch it with `git lfs pull`", key)
    return start


def describe_files(
    task: Describe, files: list[Path], weights: Path, inputs: list[DeclaredInput], precision: str
) -> Description:
    """Complete a model's inputs, and describe it as identified by the content of its files."""
    notes = declarations.complete(inputs, task.model)
    content = digests.of_files(files)
    return Description(
        inputs=inputs,
        precision=precision,
        content=content,
        identity=content,
        weights=weights.name,
        size_bytes=sum(file.stat().st_size for file in files),
        files=files,
        notes=notes,
    )


def ultralytics_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Read an export's task, classes and picture size. ONNX holds each as Python's text for it."""
    try:
        names, size = (ast.literal_eval(str(stored[key])) for key in ("names", "imgsz"))
        return {
            "task": stored["task"],
            "classes": [names[n] for n in sorted(names)],
            "size": [*size],
        }
    except (KeyError, ValueError, SyntaxError, TypeError, IndexError):
        return {}


class Lookups:
    """Tracks which of a graph's values are used as table indices or as sequence lengths."""

    def __init__(self) -> None:
        self._lengths: dict[Hashable, Axis] = {}
        self._rows: dict[Hashable, list[int]] = defaultdict(list)
        self._flows: dict[Hashable, list[tuple[Hashable, int]]] = defaultdict(list)

    def add_table(self, indices: Hashable, rows: int | None) -> None:
        if rows:
            self._rows[indices].append(rows)

    def add_length(self, value: Hashable, axis: Axis) -> None:
        """Record that `value` is the valid length of `axis`, which is a size, a name or None."""
        self._lengths[value] = self._lengths.get(value) or axis

    def add_flow(self, source: Hashable, result: Hashable, offset: int = 0) -> None:
        """Record that `result` holds elements of `source`, increased by at most `offset`."""
        self._flows[source].append((result, offset))

    def mark(self, declared: DeclaredInput, start: Hashable) -> None:
        """Set an input's index bound from the tables it reaches, and whether it is a length."""
        bounds: list[int] = []
        seen, pending = set(), [(start, 0)]
        while pending:
            value, offset = pending.pop()
            if value not in seen:
                seen.add(value)
                bounds += [rows - offset for rows in self._rows[value]]
                pending += [(result, offset + more) for result, more in self._flows[value]]
                if value in self._lengths:
                    declared.fill = "length"
                    declared.length = declared.length or self._lengths[value]
        declared.index_bound = max(1, min(bounds)) if bounds else None


def float_precision(tensors: Iterable[tuple[str, int]]) -> str:
    """Return the precision of most floating-point elements, given (dtype, size) pairs."""
    elements: Counter[str] = Counter()
    for dtype, size in tensors:
        if "float" in dtype:
            elements[_PRECISIONS.get(dtype, "fp32")] += size
    return elements.most_common(1)[0][0] if elements else "fp32"


def stored_types(weights: Iterable[tuple[str, int]]) -> str:
    """Say which types hold a model's weights, given each tensor's type and its number of them."""
    counts: Counter[str] = Counter()
    for name, size in weights:
        counts[name] += size
    shares = [(size / counts.total(), name) for name, size in counts.most_common()]
    listed = ", ".join(f"{share:.0%} {name}" for share, name in shares if share >= 0.005)
    return f"its weights are stored as {listed}"
