"""What `--dry-run` prints: a line a cell."""

from harness.matrix.matrix import Matrix


def list_cells(matrix: Matrix) -> str:
    rows = [("model", "batch", "target", "")]
    for model, size, target in matrix.cells():
        skipped = matrix.why_skipped(model.label, size, target)
        rows.append((model.label, str(size or "mixed"), target.label, skipped or ""))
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
