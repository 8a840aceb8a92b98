"""Compute digests that identify things by their content, never by their path.

Stored results hold some of these digests, so their values must never change.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def digest(value: object) -> str:
    """Return a digest of a value that is short enough to name a folder."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def of_bytes(*pieces: bytes) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def of_files(paths: Iterable[Path]) -> str:
    return of_values([file_digest(path) for path in paths])


def visible_files(folder: Path) -> list[Path]:
    """List a folder's files in order of name, without the system's hidden files."""
    files = (file for file in folder.iterdir() if not file.name.startswith(".") and file.is_file())
    return sorted(files, key=lambda file: file.name)


def by_content(value: Any, content: Callable[[Path], object]) -> Any:
    """Return the value with each path replaced by what `content` gives for it."""
    if isinstance(value, Path):
        return content(value)
    if isinstance(value, dict):  # as pairs, since the order of inputs matters
        return [[key, by_content(item, content)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [by_content(item, content) for item in value]
    return value
