"""The public Python API. docs/python.md describes it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.matrix.naming import usual_targets
from harness.matrix.reading import load_matrix
from harness.orchestrator.run import run_matrix
from harness.registry import DEFAULT_TARGETS
from harness.results import summary
from harness.results.cells import Cell, Results
from harness.system.progress import Progress, on_stderr

__all__ = ["BadInputError", "Cell", "Results", "load", "measure", "measure_model"]

PathLike = str | os.PathLike[str]


def measure(
    matrix: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    only: Sequence[str] = (),
    resume: bool = False,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Run a matrix: a file, or a mapping of the same keys. `keys` replace its top-level ones.

    Raises BadInputError before anything is measured. A cell's failure is data, never an exception.
    """
    source = matrix if isinstance(matrix, Mapping) else Path(matrix)
    patterns = [only] if isinstance(only, str) else list(only)
    return _run(load_matrix(source, settings=keys, only=patterns), out, resume, progress)


def measure_model(
    model: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Run one model, given as in a matrix's `models`. `keys` are the matrix's other keys."""
    entry = dict(model) if isinstance(model, Mapping) else os.fspath(model)
    usual = usual_targets(entry)
    # A file that a default target can run keeps the others too, as `unsupported` cells.
    targets = {} if set(usual.get("targets", [])) & set(DEFAULT_TARGETS) else usual
    return measure({"models": [entry], **targets, **keys}, out, progress=progress)


def load(*folders: PathLike) -> Results:
    """Read results from the journals of one or more results folders."""
    return summary.load(*map(Path, folders))


def _run(matrix: Matrix, out: PathLike | None, resume: bool, show: bool) -> Results:
    progress = on_stderr() if show else Progress()
    try:
        done = run_matrix(matrix, None if out is None else Path(out), progress, resume=resume)
    finally:
        progress.clear()
    if done.problem:
        raise OSError(done.problem)
    if done.interrupted:
        raise KeyboardInterrupt(f"the results so far are in {done.folder}")
    assert isinstance(done.summary, Results)
    return done.summary
