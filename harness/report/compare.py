"""Word the changes between two runs."""

from collections import Counter
from collections.abc import Iterator

from harness.quality.verdict import EXACT
from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.wording import figure, megabytes
from harness.results.gate import CellChange, Change, Changes
from harness.results.records import Gate, OutputChange

_WIDEST = 10  # as the ratio of an interval's ends
_STYLES = {"regression": "bold red", "worse": "red", "better": "green"}
_QUALITY_STATES = {
    "kept": "keeps the quality",
    "lost": "loses quality",
    "unproven": "is not shown to keep the quality",
}
_APART = (
    "Separate runs are not interleaved, so the intervals allow for {:.0%} of drift; on a quiet "
    "machine lower that with --drift, and give every cell an interval with --trials 3. "
    "To settle a small difference between two models, run "
    "harness compare old.onnx new.onnx; between two versions, put both in one matrix, as targets "
    "with different packages."
)
_INTERLEAVED = "More rounds would settle it, as with --trials 30, or a quieter machine."


def blocks(changes: Changes, interleaved: bool = False) -> Iterator[Block]:
    """Yield the comparison. With `interleaved`, it is between two models in one run."""
    yield Heading("Verdict")
    yield verdict(changes, interleaved)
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
            header = ["target", "batch", "metric", "old", "new", "changed", "verdict"]
            yield Table("Quality on the data", header, scored, 3).without_unknown_columns()
        if statuses := [_status(cell) for cell in cells if cell.old_status != cell.new_status]:
            yield Items(statuses)

    if changes.outputs:
        yield Items(list(map(_outputs, changes.outputs)))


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
        f"{cell.quality.reference_score if cell.quality else old.score:.1%}",
        f"{cell.quality.score if cell.quality else new.score:.1%}",
        f"{cell.quality.changed:.1%}" if cell.quality else wording.UNKNOWN,
        cell.quality_verdict or wording.UNKNOWN,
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


def verdict(changes: Changes, interleaved: bool) -> Items:
    """Word the gate's verdict, with the failures first."""
    several = len({cell.machine for cell in changes.cells}) > 1
    lines = [
        line
        for cell in changes.cells
        for line in _findings(
            f"{cell.model} on {cell.target} at {wording.batch(cell.batch_size)}"
            + (f" on {cell.machine}" if several else ""),
            cell,
            changes.gate,
        )
    ]
    lines.sort(key=lambda line: line[0] != "Failed:")
    if changes.passed:
        lines = list(_passed(changes)) + lines
    elif changes.gate.has_limit and not any(label != "Quality:" for label, _ in lines):
        what = "score" if any(cell.time for cell in changes.cells) else "figure"
        lines.append(("Missing:", f"no cell has both an old and a new {what}"))
    counts = Counter(cell.verdict for cell in changes.cells)
    lines.append(("Cells:", ", ".join(f"{count} {name}" for name, count in counts.items())))
    if any(_time_is_open(cell, changes.gate) for cell in changes.cells):
        advice = _INTERLEAVED if interleaved else _APART.format(changes.drift)
        lines.append(("To settle it:", advice))
    return Items(lines)


def _time_is_open(cell: CellChange, gate: Gate) -> bool:
    if gate.fail_above is None:
        return not gate.has_limit and cell.verdict == "inconclusive"
    return cell.is_open and cell.old_status == cell.new_status


def _findings(name: str, cell: CellChange, gate: Gate) -> Iterator[tuple[str, str]]:
    if cell.quality_verdict and cell.verdict != "broken":
        labels = {"lost": "Failed:", "unproven": "Inconclusive:"} if gate.has_limit else {}
        state = _QUALITY_STATES[cell.quality_verdict]
        yield labels.get(cell.quality_verdict, "Quality:"), f"{name} {state}: {cell.quality_reason}"
    if gate.has_limit and cell.verdict == "broken":
        yield "Failed:", f"{name} is broken: {cell.reason or cell.new_status}"
    elif gate.fail_above is not None:
        limit = f"{100 * gate.fail_above:g}%"
        if any(change and change.verdict == "regression" for change in (cell.time, cell.memory)):
            yield "Failed:", f"{name} is more than {limit} worse"
        elif _time_is_open(cell, gate):
            yield "Inconclusive:", f"{name} may or may not be within {limit}"
        elif cell.is_open:
            side = "new" if cell.old_status == "ok" else "old"
            yield "Missing:", f"{name} has no {side} figure; measure it there too"


def _passed(changes: Changes) -> Iterator[tuple[str, str]]:
    shown, scored = [], any(cell.quality_verdict for cell in changes.cells)
    if changes.fail_above is not None:
        shown.append(f"time and memory are shown to be within {100 * changes.fail_above:g}%")
    if scored:
        shown.append(f"quality is shown to be within {100 * changes.gate.allowed_drop:g}%")
    yield "Passed:", f"every cell's {', and its '.join(shown)}"
    if not scored and any(
        output.error is None or output.error > EXACT for output in changes.outputs
    ):
        yield "But:", "the outputs differ, and only --data lets the gate judge that"
