"""Digests that identify things by what they hold, never by where they lie.

Stored results hold some of them, so what each gives must never change.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def digest(value: object) -> str:
    """Short enough to name a folder."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def of_files(paths: Iterable[Path]) -> str:
    return of_values([file_digest(path) for path in paths])
