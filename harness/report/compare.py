"""The changes between two runs, in words."""

from collections import Counter
from collections.abc import Iterator

from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.wording import figure, megabytes
from harness.results.changes import CellChange, Change, Changes

_STYLES = {"regression": "bold red", "worse": "red", "better": "green"}
_ADVICE = (
    "Separate runs are not interleaved, so the intervals allow for {:.0%} of drift; on a quiet "
    "machine lower that with --drift. To settle a small difference between two versions, put both "
    "in one matrix, as targets with different `packages` or `python`."
)


def blocks(changes: Changes) -> Iterator[Block]:
    differences = [(f"{each.what}:", f"{each.old} -> {each.new}") for each in changes.differences]
    yield Heading("What differed between the runs")
    yield Items(differences or [("Nothing:", "same machine, versions, settings and models")])

    models: dict[tuple[str, str], list[CellChange]] = {}
    for cell in changes.cells:
        models.setdefault((cell.machine, cell.model), []).append(cell)
    several = len({cell.machine for cell in changes.cells}) > 1
    for (machine, model), cells in models.items():
        yield Heading(f"{model} on {machine}" if several else model)
        if timed := [(cell, cell.time) for cell in cells if cell.time]:
            yield _table("Latency (ms); under load, the time between two answers", timed, "time")
        if sized := [(cell, cell.memory) for cell in cells if cell.memory]:
            yield _table("Peak memory (MB)", sized, "memory")
        if statuses := [_status(cell) for cell in cells if cell.old_status != cell.new_status]:
            yield Items(statuses)

    yield Heading("Verdict")
    yield Items(_summary(changes))


def _table(caption: str, entries: list[tuple[CellChange, Change]], quantity: str) -> Table:
    shown = megabytes if quantity == "memory" else figure
    rows = [
        [
            cell.target,
            str(cell.batch_size or "mixed"),
            shown(change.old),
            shown(change.new),
            _percent(change.ratio),
            " to ".join(map(_percent, change.interval)) if change.interval else "one trial",
            change.verdict,
        ]
        for cell, change in entries
    ]
    header = ["target", "batch", "old", "new", "change", "95% interval", "verdict"]
    styles = {(row, 6): _STYLES.get(entry[1].verdict, "") for row, entry in enumerate(entries)}
    return Table(caption, header, rows, keys=2, styles=styles)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+z.0%}"


def _status(cell: CellChange) -> tuple[str, str]:
    label = f"{cell.target} at {wording.batch(cell.batch_size)}:"
    change = f"{cell.old_status or 'absent'} -> {cell.new_status or 'absent'}"
    return label, change + (f" ({cell.reason})" if cell.reason else "")


def _summary(changes: Changes) -> list[tuple[str, str]]:
    counts = Counter(cell.verdict for cell in changes.cells)
    lines = [("Cells:", ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))]
    if counts["inconclusive"] or (counts["worse"] and changes.fail_above is not None):
        lines.append(("Drift:", _ADVICE.format(changes.drift)))
    if changes.fail_above is None:
        return lines
    limit = f"{100 * changes.fail_above:g}%"
    if not changes.failed:
        return [*lines, ("Passed:", f"no clear regression above {limit}, and nothing broke")]
    for cell in changes.cells:
        name = f"{cell.model} on {cell.target} at {wording.batch(cell.batch_size)}"
        if cell.verdict == "broken":
            lines.append(("Failed:", f"{name} stopped working ({cell.new_status})"))
        elif cell.verdict == "regression":
            lines.append(("Failed:", f"{name} is more than {limit} worse"))
    return lines
