"""Tune one model: search while there is time, and confirm what was found."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from harness.build.cells import PreparedColumn
from harness.build.models import Described
from harness.commands.tune.space import Candidate, Family
from harness.commands.tune.standings import Evidence, Standings
from harness.commands.tune.strategy import finalists, first_candidates, next_candidates
from harness.engine.plan import PlannedColumn, plan_cell
from harness.engine.race import Race
from harness.engine.session import Session
from harness.protocol.load import SAMPLES_FOR
from harness.quality.verdict import EXACT
from harness.report import wording
from harness.results.cells import Results
from harness.results.choice import choose_tuned
from harness.results.metrics import METRICS
from harness.results.records import (
    CellKey,
    CellRecord,
    Failure,
    Goal,
    Record,
    Search,
    Stopped,
    Tried,
    WorkloadRecord,
)
from harness.results.summary import unranked
from harness.stats.comparisons import OBVIOUS
from harness.stats.stopping import FEWEST_ROUNDS, MIN_ROUNDS, StoppingRule
from harness.system.processes import deadline

_MAX_ROUND_SHARE = 0.4  # of the total time, so that a hung conversion cannot use it all
_MAX_CONFIRM_SHARE = 0.6
_REFERENCE_COST = 0.6  # relative to the baseline's, per sample: the reference may use batches
_OVERRUN = 0.08  # the share of extra time in which a confirmation round may finish


@dataclass
class TuningPhase:
    """Runs one model's screening or confirmation on one machine, with a separate journal."""

    session: Session
    model: Described
    machine: str
    guides: bool = False  # its scores only guide the search, and prove nothing
    _columns: dict[Candidate, PreparedColumn] = field(default_factory=dict)  # of one cell each

    def __post_init__(self) -> None:
        # A resumed search retries the cells that the machine or the time limit stopped.
        self._stale = {
            id(record)
            for record in self.session.recorder.records
            if isinstance(record, Stopped) and not record.failure.is_final
        }

    def results(self) -> Results:
        def belongs(record: Record) -> bool:
            if not isinstance(record, CellRecord | WorkloadRecord):
                return True
            place = record.machine, record.model
            return place == (self.machine, self.model.label) and id(record) not in self._stale

        return unranked(filter(belongs, self.session.recorder.records[:]), self.guides)

    def prepare(
        self, candidates: Iterable[Candidate], scored: Callable[[Candidate], bool]
    ) -> dict[Candidate, PreparedColumn]:
        """Return those whose files can be made. The others' failures are recorded."""
        wanted = list(dict.fromkeys(candidates))
        ready = {c for c, column in self._columns.items() if column.scoring or not scored(c)}
        new = [candidate for candidate in wanted if candidate not in ready]
        for size in dict.fromkeys(candidate.batch_size for candidate in new):
            self._prepare_column([c for c in new if c.batch_size == size], scored)
        return {c: self._columns[c] for c in wanted if c in self._columns}

    def give_up(self, candidates: Iterable[Candidate], failure: Failure) -> None:
        self.session.recorder.add(*(Stopped.of(self._key(c), failure) for c in candidates))

    def _key(self, candidate: Candidate) -> CellKey:
        return CellKey(self.machine, self.model.label, *candidate.key)

    def _prepare_column(
        self, candidates: list[Candidate], scored: Callable[[Candidate], bool]
    ) -> None:
        model, session, by_key = self.model, self.session, {self._key(c): c for c in candidates}
        if model.data and not any(map(scored, candidates)):  # then skip scoring the reference
            model = replace(model, data=replace(model.data, scored=False))
        cells = [
            plan_cell(key, candidate.probed, model.spec, model, session.settings)
            for key, candidate in by_key.items()
        ]
        session.lay_out([planned := PlannedColumn(model, cells)])
        if column := session.prepare(planned):
            for cell in column.cells:
                scoring = column.scoring if scored(by_key[cell.key]) else None
                self._columns[by_key[cell.key]] = column.replace(
                    cells=[cell], scoring=scoring, screening=self.guides
                )


@dataclass
class Tuner:
    families: list[Family]
    goal: Goal
    evidence: Evidence
    screening: TuningPhase
    confirming: TuningPhase
    seconds: float  # the total time for this model
    publish: Callable[[Search], None]
    unbuilt: list[Tried] = field(default_factory=list)  # the runtimes that could not be installed
    _finished: bool = False
    _rounds: int = 0

    def __post_init__(self) -> None:
        keys = {(cell.batch_size, cell.target) for cell in self.confirming.results().cells}
        self.confirmed = [c for f in self.families for c in f.candidates.values() if c.key in keys]
        self._update()

    def run(self) -> None:
        """Search and confirm until done or out of time, then publish the result."""
        try:
            with suppress(deadline.OutOfTimeError):
                self._tune()
        finally:
            self._update()
            self._publish()

    def _tune(self) -> None:
        self._screen(
            [
                candidate
                for candidate in first_candidates(self.families)
                if candidate not in self._standings.cells
            ]
        )
        # Confirm the leader early, so Ctrl-C has a result. With a rate, that takes too long.
        leader = self._standings.leader
        if (
            leader
            and not (leader.target.load.has_queue or self.confirmed)
            and next_candidates(self._standings)
        ):
            self._confirm([leader], briefly=True)
        done: list[Candidate] = []
        while True:
            exhausted, best = self._search(), finalists(self._standings)
            if best and best[0] not in done:
                self._confirm(best)
                done += best
            if finalists(self._standings)[:1] == best[:1]:  # it held up
                self._finished = exhausted
                return

    def _search(self) -> bool:
        """Screen candidates, and say whether all were tried with time left to confirm."""
        while candidates := next_candidates(self._standings):
            # With a confirmed leader there is an answer already, so a rival is always worth a try.
            has_answer = self._standings.leader in self.confirmed
            available = self._time_left() if has_answer else self.seconds
            left = self._time_left() - min(self._time_to_confirm(), available * _MAX_CONFIRM_SHARE)
            limit = self.seconds * _MAX_ROUND_SHARE
            if left <= 0:
                return False
            try:
                with deadline.within(min(left, limit)):
                    self._screen(candidates)
            except deadline.OutOfTimeError:
                new = [
                    candidate for candidate in candidates if candidate not in self._standings.cells
                ]
                if left <= limit or not new:
                    return False
                reason = f"not ready after {limit:.0f} s, which is all that `--time` leaves it"
                self.screening.give_up(new, Failure(status="timeout", reason=reason, external=True))
                self._update()
        return True

    def _screen(self, candidates: list[Candidate]) -> None:
        """Run one short screening round. The leader takes part, so that drift cancels."""
        if not candidates:
            return
        standings = self._standings
        anchors = [candidate for candidate in standings.eligible if candidate.target.interleaves][
            :1
        ]
        anchors = anchors if any(candidate.target.interleaves for candidate in candidates) else []

        def scored(candidate: Candidate) -> bool:
            new = candidate.family.is_lossy and candidate.family.plain not in standings.cells
            return new and bool(self.evidence.guiding)

        columns = self.screening.prepare([*candidates, *anchors], scored)
        for candidate, column in columns.items():
            # Its family's quality is known, so its error only has to be near the family's.
            if standings.quality(candidate) and (
                error := standings.cells[candidate.family.plain].error
            ):
                column.cells = [column.cells[0].replace(tolerance=2 * error + EXACT)]
        if columns.keys() & set(candidates):
            title = f"{self.screening.model.label}, screening"
            race = Race(title, [*columns.values()], StoppingRule(1), first_round=self._rounds)
            self.screening.session.race(race)
        self._rounds += 1
        self._update()
        if (leader := self._standings.leader) and leader is not standings.leader:
            best = wording.cost(self._standings.costs[leader], METRICS[self.goal.objective])
            where = f"{leader.target.label} at {wording.batch(leader.batch_size)}"
            self.screening.session.progress.notice(f"best so far: {where}, about {best}")

    def _confirm(self, best: list[Candidate], briefly: bool = False) -> None:
        """Run fresh trials of `best`, beside the baseline and the candidates confirmed before."""
        standings = self._standings
        beside = [self._baseline(), *(c for c in self.confirmed if c in standings.eligible)]
        chosen = best if briefly else list(dict.fromkeys([*best, *filter(None, beside)]))
        self.confirmed = list(dict.fromkeys([*self.confirmed, *chosen]))
        self._publish()
        # An exact winner needs no score, so it gets one only where there is time to spare.
        spare = not briefly and self._time_left() > 3 * self._time_to_confirm()
        columns = self.confirming.prepare(
            chosen, lambda candidate: candidate.family.is_lossy or (spare and candidate in best[:1])
        )
        session = self.confirming.session
        under_load = any(candidate.target.load.under_load for candidate in chosen)
        speed_decides = self.goal.objective in ("latency", "throughput") and not self.goal.budgets
        rule = replace(
            session.rule,
            trials=FEWEST_ROUNDS if briefly else session.rule.trials,
            budget=min(session.rule.budget, self.seconds / 10),
            max_latency=math.inf if under_load else self.goal.budgets.get("latency", math.inf),
            per_item=METRICS[self.goal.objective].higher_is_better,
            drops_slow_cells=speed_decides,
        )
        if columns:
            title = f"{self.confirming.model.label}, confirming"
            reserve = self.seconds * _OVERRUN
            session.race(Race(title, [*columns.values()], rule, reserve_seconds=reserve))
        self._update()

    def _baseline(self) -> Candidate | None:
        """Return the unmodified model on the first runtime that runs it, on its best device."""
        costs = self._standings.costs
        plain = [candidate for candidate in first_candidates(self.families) if candidate in costs]
        same_runtime = [
            candidate for candidate in plain if candidate.target.runtime == plain[0].target.runtime
        ]
        return min(same_runtime, key=costs.__getitem__, default=None)

    def _time_left(self) -> float:
        return deadline.left() - self.seconds * _OVERRUN

    def _time_to_confirm(self) -> float:
        """Estimate the seconds to confirm. The baseline's speed stands in for the reference's."""
        settings, total = self.confirming.session.settings, 0.0
        settings = self.confirming.model.spec.workload.method(settings)
        costs, best = self._standings.costs, finalists(self._standings)
        for candidate in filter(None, {*best, self._baseline()}):
            rounds = MIN_ROUNDS if costs[candidate] < OBVIOUS * costs[best[0]] else FEWEST_ROUNDS
            load = (cell := self._standings.cells[candidate]).spec.load
            cycle = (cell.mean_ms or 0) * max(1, len(cell.shapes)) / 1000
            runs = load.seconds(settings) or load.runs(settings) * cycle + 2
            if cell.capacity_per_s:  # a trial makes about two attempts
                runs = min(
                    runs, 2 * max(settings.duration, SAMPLES_FOR["p99"] / cell.capacity_per_s)
                )
            total += rounds * ((cell.cold_start_ms or 0) / 1000 + runs)
            scored = (
                1
                if candidate.family.is_lossy
                else _REFERENCE_COST * (candidate is self._baseline())
            )
            total += scored * self.evidence.confirming / (cell.items_per_s or math.inf)
        return total

    def _update(self) -> None:
        confirmed = choose_tuned(self.confirming.results(), self.goal)
        searched = self.screening.results()
        self._standings = Standings(self.families, searched, confirmed, self.goal, self.evidence)

    def _publish(self) -> None:
        baseline = self._baseline()
        runtimes = dict.fromkeys(family.plain.target.runtime_spec.title for family in self.families)
        tried = {candidate.target.runtime_spec.title for candidate in self._standings.cells}
        search = Search(
            machine=self.screening.machine,
            model=self.screening.model.label,
            goal=self.goal,
            baseline=baseline and baseline.key,
            finished=self._finished,
            space=sum(len(family.candidates) for family in self.families),
            samples=self.evidence.confirming,
            candidates=self._standings.as_records() + self.unbuilt,
            untried=[title for title in runtimes if title not in tried],
        )
        self.publish(search)


def allowance(seconds: float) -> float:
    """Return the hard time limit for a search that aims to end after `seconds`."""
    return seconds * (1 + _OVERRUN)
