"""Implement `harness run`, which measures every cell of a matrix."""

from pathlib import Path

from harness.engine.session import Executor, FinishedRun, run_session
from harness.matrix.matrix import Matrix


def run_matrix(
    matrix: Matrix, executor: Executor, out: Path | None, resume: bool = False
) -> FinishedRun:
    return run_session("run", executor.measure_all, matrix, executor, out, resume)
