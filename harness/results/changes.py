"""What changed between two runs. They were not interleaved, so drift is allowed for."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from harness import registry
from harness.errors import BadInputError
from harness.results.cells import Cell, Interval, Results
from harness.results.metrics import METRICS
from harness.results.quantiles import student
from harness.results.ranking import speed
from harness.results.records import Status
from harness.results.statistics import ALPHA, Comparison, Series, around, welch

# How far two runs of one matrix may lie apart on a shared machine, beyond what their trials show.
DRIFT = 0.35
_MEMORY_DRIFT = 0.02

ChangeVerdict = Literal[
    "regression", "broken", "inconclusive", "within", "worse", "better", "unchanged", "fixed",
    "unmeasured", "added", "removed",
]  # fmt: skip
_Key = tuple[str, str, int | None, str]


class Change(BaseModel, frozen=True):
    old: float
    new: float
    ratio: float  # above 1 is worse
    interval: Interval | None
    verdict: ChangeVerdict


class CellChange(BaseModel, frozen=True):
    machine: str  # its name
    model: str
    batch_size: int | None
    target: str
    verdict: ChangeVerdict
    old_status: Status | None
    new_status: Status | None
    reason: str | None = None
    time: Change | None = None  # latency or, under load, the time between two answers
    memory: Change | None = None  # bytes


class Difference(BaseModel, frozen=True):
    what: str
    old: str
    new: str


class Changes(BaseModel, frozen=True):
    fail_above: float | None
    drift: float
    failed: bool
    differences: list[Difference]
    cells: list[CellChange]


def changes(
    old: Results, new: Results, fail_above: float | None = None, drift: float = DRIFT
) -> Changes:
    """Cells are matched by name; between two fleets, by machine too."""
    fleets = len(old.machines) > 1 or len(new.machines) > 1
    before, after = _by_key(old, fleets), _by_key(new, fleets)
    common = [key for key in after if key in before]
    if not common:
        raise BadInputError(
            f"the results have no cell in common: the old has {_sample(old)}, and the new has "
            f"{_sample(new)}; compare two runs of one matrix, such as "
            "`harness compare results/before results/after`"
        )
    names = {machine.id: machine.name for machine in (*old.machines, *new.machines)}
    cells = [
        _cell_change(before.get(key), after.get(key), names[cell.machine], fail_above, drift)
        for key, cell in {**before, **after}.items()
    ]
    differences = {
        (what, str(facts[what]), str(value)): None
        for key in common
        for facts in [_facts(old, before[key])]
        for what, value in _facts(new, after[key]).items()
        if what in facts and facts[what] != value
    }
    bad = any(cell.verdict in ("regression", "broken") for cell in cells)
    return Changes(
        fail_above=fail_above,
        drift=drift,
        failed=bad and fail_above is not None,
        differences=[Difference(what=what, old=a, new=b) for what, a, b in differences],
        cells=cells,
    )


def _by_key(results: Results, fleets: bool) -> dict[_Key, Cell]:
    return {
        (cell.machine if fleets else "", cell.model, cell.batch_size, cell.target): cell
        for cell in results.cells
    }


def _sample(results: Results) -> str:
    names = [f"{cell.model} on {cell.target} at batch {cell.batch_size}" for cell in results.cells]
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "") if names else "none"


def _cell_change(
    old: Cell | None, new: Cell | None, machine: str, limit: float | None, drift: float
) -> CellChange:
    time = memory = None
    if old and new and old.trials and new.trials:
        if old.spec.scenario.metric == new.spec.scenario.metric:
            time = _change(speed(old), speed(new), limit, drift)
        used = [METRICS["memory"].trial_values(cell) for cell in (old, new)]
        if all(used):
            memory = _change(Series.of(used[0]), Series.of(used[1]), limit, _MEMORY_DRIFT)
    cell = new or old
    assert cell is not None
    return CellChange(
        machine=machine,
        model=cell.model,
        batch_size=cell.batch_size,
        target=cell.target,
        verdict=_outcome(old, new, time, memory),
        old_status=old.status if old else None,
        new_status=new.status if new else None,
        reason=new.reason if new else None,
        time=time,
        memory=memory,
    )


def _outcome(
    old: Cell | None, new: Cell | None, time: Change | None, memory: Change | None
) -> ChangeVerdict:
    if old is None or new is None:
        return "removed" if old else "added"
    if "skipped" in (old.status, new.status) or "ok" not in (old.status, new.status):
        return "unmeasured"
    if old.status != new.status:
        return "fixed" if new.status == "ok" else "broken"
    if memory and memory.verdict == "regression":
        return "regression"
    return time.verdict if time else "inconclusive"


def _change(old: Series, new: Series, limit: float | None, drift: float) -> Change:
    ratio, interval = new.shown / old.shown, None
    if min(len(old.logs), len(new.logs)) > 1:
        error, df = welch(old.logs, new.logs)
        reach = math.hypot(student(ALPHA, df) * math.sqrt(error), math.log1p(drift))
        low, high = around(math.exp(fmean(new.logs) - fmean(old.logs)), reach)
        interval = min(low, ratio), max(high, ratio)
    verdict = _verdict(Comparison(ratio, interval), limit)
    return Change(old=old.shown, new=new.shown, ratio=ratio, interval=interval, verdict=verdict)


def _verdict(comparison: Comparison, limit: float | None) -> ChangeVerdict:
    if comparison.interval is None:
        return "inconclusive"
    low, high = comparison.interval
    if limit is not None and low > 1 + limit:
        return "regression"
    if comparison.verdict == "different":
        return "worse" if comparison.ratio > 1 else "better"
    if comparison.verdict == "tied":
        return "unchanged"
    return "within" if limit is not None and high <= 1 + limit else "inconclusive"


def _facts(results: Results, cell: Cell) -> dict[str, Any]:
    """Whatever could explain a change, by name."""
    return {name: value for name, value in _all_facts(results, cell) if value is not None}


def _all_facts(results: Results, cell: Cell) -> Iterator[tuple[str, Any]]:
    machine, run = results.machine_of(cell), results.run_of(cell)
    yield "machine", f"{machine.name} ({machine.id})"
    for name in ("cpu", "cores", "usable_cpus", "memory_bytes", "os", "python"):
        yield name, getattr(machine, name)
    yield "GPUs", ", ".join(gpu.name for gpu in machine.gpus) or "none"
    yield "drivers", ", ".join(gpu.driver for gpu in machine.gpus if gpu.driver) or None
    yield "harness", run.harness
    yield from run.settings
    yield f"{cell.target} version", cell.actual.version or cell.spec.version
    for name in ("runtime", "host", "options", "packages"):
        yield f"{cell.target} {name}", getattr(cell.spec, name)
    for name, value in registry.scenario_keys(cell.spec).items():
        yield f"{cell.target} {name}", value or "none"
    for name in ("device", "device_name", "precision", "threads"):
        yield f"{cell.target} {name}", getattr(cell.actual, name)
    if workload := results.workload_of(cell):
        what = f"{cell.model} at batch {cell.batch_size}: model, weights or inputs"
        yield what, workload.identity[:12]
