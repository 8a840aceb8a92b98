"""Find what changed between two runs, which may have drifted, or two models of one run."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from harness import registry
from harness.errors import BadInputError
from harness.quality.verdict import EXACT
from harness.results.cells import Cell, Results, work_of
from harness.results.gate import Changes, Difference, apart, cell_change, interleaved
from harness.results.records import CellKey, Gate, Machine
from harness.results.summary import NOT_REACHED
from harness.stats.stopping import MIN_ROUNDS, is_unfinished

# How far two runs of one matrix may lie apart on a shared machine, beyond what their trials show.
DRIFT = 0.35


def changes(old: Results, new: Results, gate: Gate, drift: float = DRIFT) -> Changes:
    """Compare two runs. Cells are matched by name, and between fleets by kind of machine too."""
    pairs = _matched(old, new)
    common = [(before, after) for before, after in pairs if before and after]
    if not common and (new.cells or not old.cells):
        raise BadInputError(
            f"the results have no cell in common: the old has {_sample(old)}, and the new has "
            f"{_sample(new)}; compare two runs of one matrix, such as "
            "`harness compare results/before results/after`"
        )
    names = {machine.id: machine.name for machine in (*old.machines, *new.machines)}
    cut_short = interrupted(new)
    times = partial(apart, limit=gate.fail_above, drift=drift)

    def same_work(before: Cell | None, after: Cell | None) -> bool:
        return bool(before and after and work_of(old, before) == work_of(new, after))

    cells = [
        cell_change(
            before,
            after,
            names,
            gate,
            times,
            after.key in cut_short if after else not new.cells,
            same_work(before, after),
        )
        for before, after in pairs
    ]
    differences = {
        (what, str(facts[what]), str(value)): None
        for before, after in common
        for facts in [_facts(old, before)]
        for what, value in _facts(new, after).items()
        if what in facts and facts[what] != value
    }
    differing = [Difference(what=what, old=a, new=b) for what, a, b in differences]
    return Changes.of(cells, gate, drift=drift, differences=differing)


def model_changes(results: Results) -> Changes:
    """Compare the two models that `compare` interleaved. The old one comes first."""
    assert results.gate
    names, cut_short = (
        {machine.id: machine.name for machine in results.machines},
        interrupted(results),
    )
    models = list(dict.fromkeys(cell.model for cell in results.cells))
    pairs: dict[tuple[str, int | None, str], dict[int, Cell]] = {}
    for cell in results.cells:
        pair = pairs.setdefault((cell.machine, cell.batch_size, cell.target), {})
        pair[models.index(cell.model)] = cell
    outputs = {w.batch_size: w.change_from_old for w in results.workloads if w.change_from_old}
    same = {
        size
        for size, output in outputs.items()
        if output.error is not None and output.error <= EXACT
    }
    times = partial(
        interleaved,
        limit=results.gate.fail_above,
        sequential=results.runs[0].settings.trials == "auto",
        pairs=max(1, sum(bool(0 in pair and pair[0].trials) for pair in pairs.values())),
    )
    cells = [
        cell_change(
            old, new, names, results.gate, times, bool(new and new.key in cut_short), size in same
        )
        for (_, size, _), pair in pairs.items()
        for old, new in [(pair.get(0), pair.get(1))]
    ]
    return Changes.of(cells, results.gate, drift=0, outputs=list(outputs.values()))


def interrupted(results: Results) -> set[CellKey]:
    """List the cells that their run left unfinished."""
    found = set()
    for column in results.columns():
        rounds = max(len(cell.trials) for cell in column.cells)
        for cell in column.cells:
            # A column whose cells all lost on quality ends early by design.
            most = MIN_ROUNDS if cell.scores else rounds
            short = is_unfinished(len(cell.trials), most, results.run_of(cell).settings.trials)
            if (cell.status == "ok" and short) or cell.reason == NOT_REACHED.reason:
                found.add(cell.key)
    return found


def _matched(old: Results, new: Results) -> list[tuple[Cell | None, Cell | None]]:
    """Pair old and new cells, by machine id first, then by kind, hardware and name."""
    likenesses: list[Callable[[Machine], object]] = [
        attrgetter("id"), attrgetter("kind"), attrgetter("hardware"), attrgetter("name"),
    ]  # fmt: skip
    if len(old.machines) < 2 and len(new.machines) < 2:
        likenesses.append(lambda machine: None)
    partners: dict[CellKey, Cell] = {}
    left = list(new.cells)
    for likeness in likenesses:
        waiting: dict[object, list[Cell]] = {}
        for cell in left:
            waiting.setdefault(_key(cell, likeness(new.machine_of(cell))), []).append(cell)
        for cell in (cell for cell in old.cells if cell.key not in partners):
            if matches := waiting.get(_key(cell, likeness(old.machine_of(cell)))):
                partners[cell.key] = matches.pop(0)
        left = [cell for cells in waiting.values() for cell in cells]
    return [*((cell, partners.get(cell.key)) for cell in old.cells), *((None, c) for c in left)]


def _key(cell: Cell, machine: object) -> object:
    return machine, cell.model, cell.batch_size, cell.target


def _sample(results: Results) -> str:
    names = [f"{cell.model} on {cell.target} at batch {cell.batch_size}" for cell in results.cells]
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "") if names else "none"


def _facts(results: Results, cell: Cell) -> dict[str, Any]:
    """Return the facts about a cell that could explain a change, by name."""
    return {name: value for name, value in _all_facts(results, cell) if value is not None}


def _all_facts(results: Results, cell: Cell) -> Iterator[tuple[str, Any]]:
    machine, run = results.machine_of(cell), results.run_of(cell)
    yield "machine", f"{machine.name} ({machine.id})"
    for name in ("cpu", "cores", "usable_cpus", "memory_bytes", "os", "python"):
        yield name, getattr(machine, name)
    yield "GPUs", ", ".join(gpu.name for gpu in machine.gpus) or "none"
    yield "drivers", ", ".join(gpu.driver for gpu in machine.gpus if gpu.driver) or None
    yield "harness", run.harness
    unused = cell.spec.load.unused_settings + cell.spec.workload.unused_settings
    yield from ((name, value) for name, value in run.settings if name not in unused)
    yield f"{cell.target} version", cell.actual.version or cell.spec.version
    for name in ("runtime", "host", "options", "packages"):
        yield f"{cell.target} {name}", getattr(cell.spec, name)
    for name, value in registry.request_keys(cell.spec).items():
        yield f"{cell.target} {name}", value or "none"
    for name in ("device", "device_name", "precision", "threads"):
        yield f"{cell.target} {name}", getattr(cell.actual, name)
    if workload := results.workload_of(cell):
        what = f"{cell.model} at batch {cell.batch_size}: model, weights or inputs"
        yield what, workload.identity[:12]
