"""Judge a cell that was measured before and after a change."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, Literal, Self

from harness.datamodel import DataModel, Interval
from harness.quality.records import Quality, Verdict, VerdictName
from harness.quality.scoring import between
from harness.quality.verdict import judge, quality_of
from harness.results.cells import Cell
from harness.results.metrics import METRICS
from harness.results.ranking import own_speed, speed
from harness.results.records import Gate, OutputChange, Status
from harness.stats.comparisons import (
    ALPHA,
    Comparison,
    Series,
    around,
    student,
    welch,
)
from harness.stats.stopping import paired_change

_MEMORY_DRIFT = 0.02
# What a single trial may be off by, besides drift. A gap beyond both needs no interval.
_TRIAL_NOISE, _MEMORY_NOISE = 0.5, 0.1

ChangeVerdict = Literal[
    "regression", "broken", "inconclusive", "within", "worse", "better", "unchanged", "fixed",
    "unmeasured", "added", "removed",
]  # fmt: skip
FAILING = ("regression", "broken")
_BY_QUALITY: dict[str, ChangeVerdict] = {"lost": "regression", "unproven": "inconclusive"}


class Change(DataModel, frozen=True):
    old: float
    new: float
    ratio: float  # above 1 is worse
    interval: Interval | None
    verdict: ChangeVerdict


class CellChange(DataModel, frozen=True):
    machine: str  # its name
    model: str
    batch_size: int | None
    target: str
    verdict: ChangeVerdict
    old_status: Status | None
    new_status: Status | None
    reason: str | None = None
    time: Change | None = None  # latency or, for a rate, the time between two answers
    memory: Change | None = None  # bytes
    old_quality: Quality | None = None
    new_quality: Quality | None = None
    quality: Quality | None = None  # of the new cell, with the old one as its reference
    quality_verdict: VerdictName | None = None  # None where neither has data
    quality_reason: str | None = None
    within_limit: bool = False  # shown to be, in time and in memory

    @property
    def is_open(self) -> bool:
        """Say whether the cell is inconclusive: it runs, but neither fails nor passes the gate."""
        works = "ok" in (self.old_status, self.new_status)
        return works and not self.within_limit and self.verdict not in FAILING


class Difference(DataModel, frozen=True):
    what: str
    old: str
    new: str


class Changes(DataModel, frozen=True):
    fail_above: float | None
    max_drop: float | None = None  # as given
    drift: float
    failed: bool
    passed: bool  # every cell is shown to be within the limits; a gate may do neither
    differences: list[Difference] = []
    cells: list[CellChange]
    outputs: list[OutputChange] = []  # between two models

    @classmethod
    def of(cls, cells: list[CellChange], gate: Gate, **fields: Any) -> Self:
        failed = gate.has_limit and any(cell.verdict in FAILING for cell in cells)
        shown = gate.has_limit and not failed and not _open_limits(cells, gate, True)
        return cls(**dict(gate), failed=failed, passed=shown, cells=cells, **fields)

    @property
    def gate(self) -> Gate:
        return Gate(fail_above=self.fail_above, max_drop=self.max_drop)

    def exit_code(self, strict: bool) -> int:
        """Return the exit code. With `strict`, unproven quality fails only given a `max_drop`."""
        with_quality = self.max_drop is not None
        return int(self.failed or (strict and _open_limits(self.cells, self.gate, with_quality)))


def _open_limits(cells: list[CellChange], gate: Gate, with_quality: bool) -> bool:
    """Say whether something is not shown to be within its limit."""
    timed = any(cell.within_limit for cell in cells) and not any(cell.is_open for cell in cells)
    verdicts = {cell.quality_verdict for cell in cells} - {None}
    kept = verdicts == {"kept"} or (not verdicts and gate.max_drop is None)
    return (gate.fail_above is not None and not timed) or (with_quality and not kept)


def cell_change(
    old: Cell | None,
    new: Cell | None,
    machines: dict[str, str],
    gate: Gate,
    compare_times: Callable[[Cell, Cell], Change],
    interrupted: bool,
    same_outputs: bool,
) -> CellChange:
    """Judge one cell. `machines` maps ids to names, and `same_outputs` says references agree."""
    time = memory = None
    limit = gate.fail_above
    if old and new and old.trials and new.trials:
        same_metric = old.spec.load.metric == new.spec.load.metric
        if same_metric and not (old.unranked or new.unranked):
            time = compare_times(old, new)
        before, after = (METRICS["memory"].trial_values(cell) for cell in (old, new))
        if before and after:
            memory = _apart(
                Series.of(before), Series.of(after), limit, _MEMORY_DRIFT, _MEMORY_NOISE
            )
    cell, damage = new or old, _damage(old, new, interrupted)
    assert cell is not None
    verdict = _outcome(old, new, time, memory)
    verdict = "broken" if damage and verdict != "regression" else verdict
    measured = time is not None and verdict not in (*FAILING, "fixed", "unmeasured")
    quality, kept = _quality_change(old, new, gate.allowed_drop, same_outputs)
    if kept and verdict not in FAILING:
        verdict = _BY_QUALITY.get(kept.name, verdict) if gate.has_limit else verdict
    return CellChange(
        machine=machines[cell.machine],
        model=cell.model,
        batch_size=cell.batch_size,
        target=cell.target,
        verdict=verdict,
        old_status=old.status if old else None,
        new_status=new.status if new else None,
        reason=damage or (new.reason if new else None),
        time=time,
        memory=memory,
        old_quality=old.quality if old else None,
        new_quality=new.quality if new else None,
        quality=quality,
        quality_verdict=kept.name if kept else None,
        quality_reason=kept.reason if kept else None,
        within_limit=measured
        and all(is_within(change, limit) for change in (time, memory) if change),
    )


def _quality_change(
    old: Cell | None, new: Cell | None, max_drop: float, same_outputs: bool
) -> tuple[Quality | None, Verdict | None]:
    if not (old and old.is_valid and (old.scores or (new and new.scores))):
        return None, None
    scores = new and new.scores_against_old
    # Without labels, two stored scores can be compared only if they have the same reference.
    if not scores and old.scores and new and new.scores and (same_outputs or old.scores.has_labels):
        scores = between(old.scores, new.scores)
    if not (new and scores):
        return None, Verdict("unproven", "the two did not answer the same samples in the same way")
    exact = same_outputs and old.spec.precision == new.spec.precision and not scores.changed
    quality = quality_of(scores, max_drop)
    verdict = judge(quality, exact, max_drop, "the old model")
    return quality.replace(verdict=verdict.name, reason=verdict.reason), verdict


def is_within(change: Change, limit: float | None) -> bool:
    return limit is not None and change.interval is not None and change.interval[1] <= 1 + limit


def apart(old: Cell, new: Cell, limit: float | None, drift: float) -> Change:
    """Estimate the change in time between separate runs, allowing for the machine's drift."""
    return _apart(own_speed(old), own_speed(new), limit, drift, _TRIAL_NOISE)


def _apart(old: Series, new: Series, limit: float | None, drift: float, noise: float) -> Change:
    ratio, interval = new.shown / old.shown, None
    if min(len(old.logs), len(new.logs)) > 1:
        error, df = welch(old.logs, new.logs)
        half_width = math.hypot(student(ALPHA, df) * math.sqrt(error), math.log1p(drift))
        low, high = around(math.exp(fmean(new.logs) - fmean(old.logs)), half_width)
        interval = min(low, ratio), max(high, ratio)
    return _change(old, new, Comparison(ratio, interval), limit, (1 + drift) * (1 + noise))


def interleaved(old: Cell, new: Cell, limit: float | None, sequential: bool, pairs: int) -> Change:
    """Estimate the change between interleaved models, corrected for all rounds and `pairs`."""
    before, after = speed(old), speed(new)
    comparison = paired_change(before, after, sequential, pairs)
    return _change(before, after, comparison, limit, (1 + _TRIAL_NOISE) ** 2)


def _change(
    old: Series, new: Series, comparison: Comparison, limit: float | None, beyond_doubt: float
) -> Change:
    least = math.exp(min(new.logs) - max(old.logs)) / beyond_doubt
    verdict = _verdict(comparison, limit)
    if limit is not None and least > 1 + limit:
        verdict = "regression"
    elif least > 1 and verdict == "inconclusive":
        verdict = "worse"
    ratio, interval = comparison.ratio, comparison.interval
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


def _damage(old: Cell | None, new: Cell | None, interrupted: bool) -> str | None:
    """Say what broke in a cell that was `ok`, where its status does not show it."""
    if old is None or not old.is_valid:
        return None
    if interrupted:
        return "the new run was interrupted before it had finished this cell"
    if new is None or new.status != "ok":
        return None
    if new.overloaded:
        return f"it is overloaded now: {new.overloaded}"
    if new.unranked:
        return new.unranked
    before, after = ([w for w in c.warnings if w.code == "unchecked_output"] for c in (old, new))
    lost = not before or (old.error is not None and new.error is None)
    return after[0].message if after and lost else None


def _outcome(
    old: Cell | None, new: Cell | None, time: Change | None, memory: Change | None
) -> ChangeVerdict:
    if old is None or new is None:
        return "removed" if old else "added"
    if "skipped" in (old.status, new.status) or not (old.is_valid or new.is_valid):
        return "unmeasured"
    if old.is_valid != new.is_valid:
        return "fixed" if new.is_valid else "broken"
    if memory and memory.verdict == "regression":
        return "regression"
    return time.verdict if time else "inconclusive"
