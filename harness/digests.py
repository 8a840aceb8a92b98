"""Digests that identify a model by what it holds, never by where it lies."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def of_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def of_files(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return of_values(digests)
