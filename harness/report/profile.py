"""Render profiles as side-by-side tables and as CSV."""

import csv
import io
from collections.abc import Callable, Iterator

from harness.report import wording
from harness.report.blocks import Block, Heading, Items, Table
from harness.report.spreadsheet import inert
from harness.report.wording import UNKNOWN, figure
from harness.results.profiles.records import OUTSIDE, Figures, Profile, ProfiledCell, Total

_NOT_EXPOSED = "not exposed"
_OUTSIDE = "outside operators"
_CAUSES_SHOWN = 3
_SMALLEST_CAUSE = 0.01  # of the slower run
_TIE_RATIO = 1.05  # one process per cell cannot resolve a smaller ratio
_HEAVY_PROFILER = 1.25
_SLOWEST_SHOWN = 10


def profile_blocks(profile: Profile) -> list[Block]:
    return [block for cells in profile.columns() for block in column_blocks(cells)]


def column_blocks(cells: list[ProfiledCell]) -> list[Block]:
    """Render the cells of one model and batch size."""
    measured = sorted((cell for cell in cells if cell.run_ms), key=_unprofiled_ms)
    blocks: list[Block] = [Heading(f"{cells[0].model}, {wording.batch(cells[0].batch_size)}")]
    if measured:
        blocks.append(_side_by_side(measured))
    if len(measured) == 1:
        blocks.append(_slowest_operators(measured[0]))
    items = [(f"{cell.target}:", _why_slower(cell, measured[0])) for cell in measured[1:]]
    remarks: dict[str, list[str]] = {}
    for cell in cells:
        for remark in _remarks(cell):
            remarks.setdefault(remark, []).append(cell.target)
    items += [(f"{', '.join(targets)}:", remark) for remark, targets in remarks.items()]
    return [*blocks, Items(items)] if items else blocks


def _family(cell: ProfiledCell, name: str) -> Total | None:
    return next((total for total in cell.families if total.name == name), None)


def _parts_ms(cell: ProfiledCell) -> dict[str, float]:
    outside = sum(filter(None, cell.outside_ms.values()))
    return {**{total.name: total.mean_ms for total in cell.families}, _OUTSIDE: outside}


def _ms(value: float | None) -> str:
    return "<0.001" if value and value < 0.001 else figure(value)


def _side_by_side(cells: list[ProfiledCell]) -> Table:
    def row(title: str, entry: Callable[[ProfiledCell], str]) -> list[str]:
        return [title, *map(entry, cells)]

    def spread(name: str) -> float:
        times = [_parts_ms(cell).get(name, 0) for cell in cells]
        return max(times) - (min(times) if cells[1:] else 0)

    names = dict.fromkeys(total.name for cell in cells for total in cell.families)
    rows = [
        [name, *(_family_entry(_family(cell, name)) for cell in cells)]
        for name in sorted(names, key=spread, reverse=True)
    ]
    for name, title in OUTSIDE.items():
        times = (cell.outside_ms.get(name) for cell in cells)
        rows.append([title, *(_NOT_EXPOSED if ms is None else _ms(ms) for ms in times)])
    bold = {(len(rows), column): "bold" for column in range(len(cells) + 1)}
    rows += [
        row("profiled run", lambda cell: _ms(cell.run_ms)),
        row("without the profiler", lambda cell: _ms(cell.unprofiled_ms)),
        row("profiler's slowdown", lambda c: wording.times(c.slowdown) if c.slowdown else UNKNOWN),
        row("load and prepare, once", _startup),
        row("GFLOP (time covered)", lambda cell: _cost_with_coverage(cell, "flops")),
        row("MB moved (time covered)", lambda cell: _cost_with_coverage(cell, "bytes")),
    ]
    order = "largest differences first" if cells[1:] else "slowest first"
    caption = f"Time in one run (ms), {order}; * includes fused operators"
    return Table(caption, ["", *(cell.target for cell in cells)], rows, styles=bold)


def _family_entry(total: Total | None) -> str:
    if total is None:
        return "none"
    return ("*" if total.fused_count else "") + _ms(total.mean_ms)


def _startup(cell: ProfiledCell) -> str:
    times = [ms for phase in ("load", "prepare") if (ms := cell.startup_ms.get(phase))]
    return figure(sum(times)) if times else UNKNOWN


def _cost_with_coverage(cell: ProfiledCell, cost: str) -> str:
    total = cell.total
    if total is None or not (coverage := getattr(total, f"{cost}_coverage")):
        return UNKNOWN
    moved = (total.bytes_read or 0) + (total.bytes_written or 0)
    amount = (total.flops or 0) / 1e9 if cost == "flops" else moved / 1e6
    return f"{figure(amount)} ({int(coverage * 100 + 1e-9)}%)"


def _slowest_operators(cell: ProfiledCell) -> Table:
    ops = sorted(cell.ops, key=lambda op: -op.mean_ms)[:_SLOWEST_SHOWN]
    rows = []
    for op in ops:
        rates = map(figure, (op.gflop_per_s, op.gb_per_s))
        rows.append([op.name, op.type, _ms(op.mean_ms), f"{op.share:.0%}", *rates])
    return Table("The slowest operators", ["", "type", "ms", "share", "GFLOP/s", "GB/s"], rows)


def _unprofiled_ms(cell: ProfiledCell) -> float:
    return cell.unprofiled_ms or cell.run_ms or 0


def _why_slower(cell: ProfiledCell, fastest: ProfiledCell) -> str:
    """Explain a gap. It is measured without the profilers, whose overheads differ."""
    if _unprofiled_ms(cell) < _TIE_RATIO * _unprofiled_ms(fastest):
        return f"about tied with {fastest.target}; `harness run` gives a verdict"
    parts, fastest_parts = _parts_ms(cell), _parts_ms(fastest)
    gaps = sorted(
        ((ms - fastest_parts.get(name, 0), name) for name, ms in parts.items()), reverse=True
    )
    causes = ", ".join(
        f"{name} +{_ms(gap)}"
        for gap, name in gaps[:_CAUSES_SHOWN]
        if gap >= _SMALLEST_CAUSE * _unprofiled_ms(cell)
    )
    text = f"{_ms(_unprofiled_ms(cell) - _unprofiled_ms(fastest))} ms slower than {fastest.target}"
    return f"{text}; as profiled, {causes}" if causes else text


def _remarks(cell: ProfiledCell) -> Iterator[str]:
    if cell.status not in ("ok", "skipped"):
        log = cell.log and f"see {cell.log}"
        yield "; ".join(filter(None, (f"{cell.status}, {cell.reason}", cell.remedy, log)))
    if cell.slowdown and cell.slowdown > _HEAVY_PROFILER:
        yield f"the profiler slows it {wording.times(cell.slowdown)}, so its times read long"
    elif cell.slowdown and cell.slowdown < 1 / _HEAVY_PROFILER:
        yield "it ran faster with the profiler than without, so its times are unsteady"
    yield from (f"{w.code}: {w.message}; {w.remedy}" for w in cell.warnings)
    yield from cell.notes


def profile_csv(profile: Profile, listed: str, kind: type[Figures]) -> str:
    """Write a row for each `kind` record in the cells' field `listed`."""
    keys = ["model", "batch_size", "target"]
    fields = list(dict.fromkeys(["name", *kind.model_fields]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(keys + fields)
    for cell in profile.cells:
        key_values = [getattr(cell, key) for key in keys]
        for row in getattr(cell, listed):
            writer.writerow(map(_entry, [*key_values, *(getattr(row, name) for name in fields)]))
    return text.getvalue()


def _entry(value: object) -> object:
    return inert(" ".join(map(str, value)) if isinstance(value, list) else value)
