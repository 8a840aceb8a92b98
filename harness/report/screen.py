"""Format the default terminal output: the grid, and then the recommendation."""

from collections.abc import Iterator
from dataclasses import replace
from io import StringIO

from rich.console import Console

from harness.report import advice, compare, details, grid, machines, tuning, wording
from harness.report.blocks import Block, Items, print_blocks
from harness.report.grid import Footnotes
from harness.results.cells import Cell, Results, by_model
from harness.results.changes import model_changes

_FOLDED = ("unavailable", "skipped")


def blocks(results: Results, command: list[str] | None = None) -> Iterator[Block]:
    """Yield the terminal output. `command` is the `tune` command to suggest, if known."""
    footnotes, models = Footnotes(), by_model(results.cells).values()
    shown = [cell for cells in models for cell in _without_empty(cells)]
    if len(results.machines) == 1:
        yield Items([("Machine:", wording.system_in(results, results.machines[0]))])
    if results.gate:
        yield from compare.blocks(model_changes(results), interleaved=True)
        return
    if results.searches and set(by_model(results.cells)) <= advice.tuned(results):
        yield from tuning.blocks(results, command)
        return
    yield from _grids(results, shown, footnotes)
    noted = [cell for cell in shown if _needs_its_notes(cell)]
    on_models = dict.fromkeys((f"{w.model}:", note) for w in results.workloads for note in w.notes)
    if below := footnotes.items() + grid.notes(noted) + [*on_models] + _left_out(results, shown):
        yield Items(below)
    yield from machines.blocks(results)
    yield from grid.conclusion(results, command)


def interim_lines(results: Results, width: int) -> list[str]:
    """Format the figures so far."""
    measured = [cell.replace(warnings=[]) for cell in results.cells if cell.trials]
    text = _printed(_grids(results, measured, Footnotes()), width)
    return [*text.splitlines(), ""] if measured else []


def as_text(results: Results) -> str:
    return _printed(blocks(results), 100).rstrip()


def _printed(shown: Iterator[Block], width: int) -> str:
    text = StringIO()
    print_blocks(shown, Console(file=text, width=width, force_jupyter=False, color_system=None))
    return text.getvalue()


def _grids(results: Results, cells: list[Cell], footnotes: Footnotes) -> Iterator[Block]:
    for model_cells in by_model(cells).values():
        for table in grid.grids(model_cells, footnotes):
            yield replace(table, caption=f"{grid.title(results, model_cells[0])}: {table.caption}")
        yield from details.traffic(model_cells)
        yield from details.quality(model_cells)


def _needs_its_notes(cell: Cell) -> bool:
    """Say whether the cell's device, traffic, precision or rounds make its notes worth showing."""
    unusual = cell.spec.device != "cpu" or cell.spec.load.has_queue or cell.actual.undelegated
    uneven = cell.trials and (cell.speed_fit.stalls or None in cell.speed_fit.levels)
    return bool(unusual or uneven or cell.lower_precision)


def _without_empty(cells: list[Cell]) -> list[Cell]:
    """Drop the rows and columns that have nothing to show, unless that would drop them all."""
    shown = [cell for cell in cells if cell.status not in _FOLDED]
    targets, sizes = {c.target for c in shown}, {c.batch_size for c in shown}
    return [c for c in cells if c.target in targets and c.batch_size in sizes] or cells


def _left_out(results: Results, shown: list[Cell]) -> list[tuple[str, str]]:
    placed, targets = set(map(id, shown)), {cell.target for cell in shown}
    rest = [cell for cell in results.cells if id(cell) not in placed]
    lacking = dict.fromkeys(
        cell.target for cell in rest if cell.status == "unavailable" and cell.target not in targets
    )
    others = [cell for cell in rest if cell.target not in lacking]
    lines = []
    if lacking:
        lines.append(("Not available here:", f"{', '.join(lacking)} (--verbose says why)"))
    if others:
        reasons = wording.listing(list(dict.fromkeys(str(cell.reason) for cell in others)), 2)
        lines.append(("Left out:", f"{len(others)} {'cells' if others[1:] else 'cell'}: {reasons}"))
    return lines
