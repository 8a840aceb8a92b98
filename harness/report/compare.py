"""The changes between two runs, in words."""

from collections import Counter
from collections.abc import Iterator

from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.wording import figure, megabytes
from harness.results.gate import CellChange, Change, Changes, OutputChange
from harness.results.quality import EXACT

_WIDEST = 10  # as the ratio of an interval's ends
_STYLES = {"regression": "bold red", "worse": "red", "better": "green"}
_APART = (
    "Separate runs are not interleaved, so the intervals allow for {:.0%} of drift; on a quiet "
    "machine lower that with --drift. To settle a small difference between two models, run "
    "harness compare old.onnx new.onnx; between two versions, put both in one matrix, as targets "
    "with different packages."
)
_INTERLEAVED = "More rounds would settle it, as with --trials 30, or a quieter machine."


def blocks(changes: Changes, interleaved: bool = False) -> Iterator[Block]:
    """With `interleaved`, the changes are between two models in one run."""
    if not interleaved:
        differences = [(f"{d.what}:", f"{d.old} -> {d.new}") for d in changes.differences]
        yield Heading("What differed between the runs")
        yield Items(differences or [("Nothing:", "same machine, versions, settings and models")])

    models: dict[tuple[str, str], list[CellChange]] = {}
    for cell in changes.cells:
        models.setdefault((cell.machine, "" if interleaved else cell.model), []).append(cell)
    several = len({cell.machine for cell in changes.cells}) > 1
    for (machine, model), cells in models.items():
        yield Heading(f"{model} on {machine}" if several else model or "New model against old")
        if timed := [(cell, cell.time) for cell in cells if cell.time]:
            yield _table(
                "Latency (ms); for throughput or capacity, the time between two answers",
                timed,
                "time",
            )
        if sized := [(cell, cell.memory) for cell in cells if cell.memory]:
            yield _table("Peak memory (MB)", sized, "memory")
        if scored := [row for cell in cells if (row := _quality(cell))]:
            yield Table(
                "Quality on the data", ["target", "batch", "metric", "old", "new"], scored, 3
            )
        if statuses := [_status(cell) for cell in cells if cell.old_status != cell.new_status]:
            yield Items(statuses)

    if changes.outputs:
        yield Items(list(map(_outputs, changes.outputs)))
    yield Heading("Verdict")
    yield Items(_summary(changes, _INTERLEAVED if interleaved else _APART.format(changes.drift)))


def _table(caption: str, entries: list[tuple[CellChange, Change]], quantity: str) -> Table:
    shown = megabytes if quantity == "memory" else figure
    rows = [
        [
            cell.target,
            str(cell.batch_size or "mixed"),
            shown(change.old),
            shown(change.new),
            _percent(change.ratio),
            _interval(change),
            change.verdict,
        ]
        for cell, change in entries
    ]
    header = ["target", "batch", "old", "new", "change", "interval", "verdict"]
    styles = {(row, 6): _STYLES.get(entry[1].verdict, "") for row, entry in enumerate(entries)}
    return Table(caption, header, rows, keys=2, styles=styles)


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+z.{0 if abs(ratio - 1) >= 0.2 else 1}%}"


def _interval(change: Change) -> str:
    if change.interval is None:
        return "one trial"
    low, high = change.interval
    return "too wide" if high > _WIDEST * low else f"{_percent(low)} to {_percent(high)}"


def _quality(cell: CellChange) -> list[str] | None:
    old, new = cell.old_quality, cell.new_quality
    if not old or not new or old.metric != new.metric:
        return None
    return [
        cell.target,
        str(cell.batch_size or "mixed"),
        new.metric,
        f"{old.score:.1%}",
        f"{new.score:.1%}",
    ]


def _outputs(change: OutputChange) -> tuple[str, str]:
    label = f"Outputs at {wording.batch(change.batch_size)}:"
    if change.error is None:
        return label, f"not compared: {change.problem}"
    facts = [f"relative L2 difference {wording.error(change.error)}"]
    facts += [] if change.cosine is None else [f"cosine {change.cosine:.4f}"]
    if change.top1_agreement is not None:
        facts.append(f"the same top class in {change.top1_agreement:.0%}")
    return label, ", ".join(facts) if change.error else "identical"


def _status(cell: CellChange) -> tuple[str, str]:
    label = f"{cell.target} at {wording.batch(cell.batch_size)}:"
    change = f"{cell.old_status or 'absent'} -> {cell.new_status or 'absent'}"
    return label, change + (f" ({cell.reason})" if cell.reason else "")


def _summary(changes: Changes, advice: str) -> list[tuple[str, str]]:
    counts = Counter(cell.verdict for cell in changes.cells)
    lines = [("Cells:", ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))]
    if changes.fail_above is None:
        return lines + ([("To settle it:", advice)] if counts["inconclusive"] else [])
    limit = f"{100 * changes.fail_above:g}%"
    if changes.passed:
        lines.append(("Passed:", f"every cell's time and memory are shown to be within {limit}"))
        differ = any(each.error is None or each.error > EXACT for each in changes.outputs)
        return lines + ([("But:", "the outputs differ, which the gate does not judge")] * differ)
    several = len({cell.machine for cell in changes.cells}) > 1
    unsettled = False
    for cell in changes.cells:
        name = f"{cell.model} on {cell.target} at {wording.batch(cell.batch_size)}"
        name += f" on {cell.machine}" if several else ""
        if cell.verdict == "broken":
            lines.append(("Failed:", f"{name} is broken: {cell.reason or cell.new_status}"))
        elif cell.verdict == "regression":
            lines.append(("Failed:", f"{name} is more than {limit} worse"))
        elif cell.is_open and cell.old_status == cell.new_status:
            lines.append(("Inconclusive:", f"{name} may or may not be within {limit}"))
            unsettled = True
        elif cell.is_open:
            side = "new" if cell.old_status == "ok" else "old"
            lines.append(("Missing:", f"{name} has no {side} figure; measure it there too"))
    if not lines[1:]:
        lines.append(("Missing:", "no cell has both an old and a new figure"))
    return lines + ([("To settle it:", advice)] if unsettled else [])
