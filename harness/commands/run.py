"""Implement `harness run`, which measures every cell of a matrix."""

from pathlib import Path

from harness.engine.plan import why_unsupported
from harness.engine.session import Executor, FinishedRun, run_session
from harness.matrix.matrix import Matrix


def run_matrix(
    matrix: Matrix, executor: Executor, out: Path | None, resume: bool = False
) -> FinishedRun:
    return run_session("run", executor.measure_all, matrix, executor, out, resume)


def list_cells(matrix: Matrix) -> str:
    """List the cells for --dry-run, with why any would not be measured."""
    rows, unsupported = [("model", "batch", "target", "")], {}
    for model, size, target in matrix.cells():
        kind = model.format, model.source, model.workload, target.label
        if kind not in unsupported:
            reason = why_unsupported(model, target, matrix.settings)
            unsupported[kind] = f"unsupported: {reason}" if reason else ""
        note = matrix.why_skipped(model.label, size, target) or unsupported[kind]
        rows.append((model.label, str(size or "mixed"), target.label, note))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{model:{widths[0]}}  {size:>{widths[1]}}  {target:{widths[2]}}  {note}".rstrip()
        for model, size, target, note in rows
    ]
    settings, wanted = matrix.settings, sum(not note for *_, note in rows[1:])
    summary = (
        f"{wanted} of {len(rows) - 1} cells to measure, where this machine can; trials: "
        f"{settings.trials}; the last {settings.average_last} of {settings.runs} runs"
    )
    return "\n".join([*lines, "", summary])
