"""Tune one model: search while there is time, and confirm what was found."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from harness.commands.tune.phase import TuningPhase
from harness.commands.tune.space import Candidate, Family
from harness.commands.tune.standings import Evidence, Standings
from harness.commands.tune.strategy import finalists, first_candidates, next_candidates
from harness.engine.race import Race
from harness.protocol.load import SAMPLES_FOR
from harness.quality.verdict import EXACT
from harness.report import wording
from harness.results.choice import choose_tuned
from harness.results.metrics import METRICS
from harness.results.records import (
    Failure,
    Goal,
    Search,
    Tried,
)
from harness.stats.comparisons import OBVIOUS
from harness.stats.stopping import FEWEST_ROUNDS, MIN_ROUNDS, StoppingRule
from harness.system.processes import deadline

_MAX_ROUND_SHARE = 0.4  # of the total time, so that a hung conversion cannot use it all
_MAX_CONFIRM_SHARE = 0.6
_REFERENCE_COST = 0.6  # relative to the baseline's, per sample: the reference may use batches
_OVERRUN = 0.08  # the share of extra time in which a confirmation round may finish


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
    spent: dict[str, float] = field(default_factory=dict)  # seconds, by activity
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
        self._confirm_as_given()
        self._screen([c for c in first_candidates(self.families) if c not in self._standings.cells])
        done: list[Candidate] = []
        while True:
            exhausted, best = self._search(), finalists(self._standings)
            if best and best[0] not in done:
                done += self._confirm(best)
            if finalists(self._standings)[:1] == best[:1]:  # it held up
                has_unjudged = self.screening.has_unjudged or self.confirming.has_unjudged
                self._finished = exhausted and not has_unjudged
                return

    def _confirm_as_given(self) -> None:
        """Confirm the unmodified model before anything is exported, so that there is an answer."""
        given = first_candidates(self.families)
        runtimes = [candidate.target.runtime for candidate in given]
        given.sort(key=lambda c: (runtimes.index(c.target.runtime), c.target.on_cpu))
        for candidate in given:
            if any(cell.status == "ok" for cell in self.confirming.results().cells):
                return
            if candidate.target.rate == "max":
                self._confirm_if_quick(candidate)
                return
            self._confirm([candidate], briefly=True)

    def _confirm_if_quick(self, candidate: Candidate) -> None:
        """The lower a capacity is, the longer its requests take to arrive."""
        self._screen([candidate] * (candidate not in self._standings.cells))
        limit = self.seconds / 3
        if candidate in self._standings.eligible and self._seconds_of_trial(candidate) < limit:
            with suppress(deadline.OutOfTimeError), deadline.within(limit):
                self._confirm([candidate], briefly=True)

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
        anchors = [c for c in standings.eligible if c.target.interleaves][:1]
        anchors = anchors if any(candidate.target.interleaves for candidate in candidates) else []

        def scored(candidate: Candidate) -> bool:
            new = candidate.family.is_lossy and candidate.family.plain not in standings.cells
            return new and bool(self.evidence.guiding)

        with self._timed(_preparing(candidates)):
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
            with self._timed("screening"):
                self.screening.session.race(race)
        self._rounds += 1
        killed = self.screening.forget_killed([*candidates, *anchors])
        self._update()
        if (leader := self._standings.leader) and leader is not standings.leader:
            best = wording.cost(self._standings.costs[leader], METRICS[self.goal.objective])
            where = f"{leader.target.label} at {wording.batch(leader.batch_size)}"
            self.screening.session.progress.notice(f"best so far: {where}, about {best}")
        self._screen(killed)

    def _confirm(self, best: list[Candidate], briefly: bool = False) -> list[Candidate]:
        """Run fresh trials of `best` and its rivals, and return those that there was time for."""
        chosen = best if briefly else self._with_rivals(best)
        self.confirmed = list(dict.fromkeys([*self.confirmed, *chosen]))
        self._publish()
        # An exact winner needs no score, so it gets one only where there is time to spare.
        spare = not briefly and self._time_left() > 3 * self._time_to_confirm()
        with self._timed(_preparing(chosen)):
            columns = self.confirming.prepare(
                chosen, lambda c: c.family.is_lossy or (spare and c in best[:1])
            )
        session = self.confirming.session
        under_load = any(candidate.target.load.under_load for candidate in chosen)
        speed_decides = self.goal.objective in ("latency", "throughput") and not self.goal.budgets
        rule = replace(
            session.rule,
            trials=(1 if under_load else FEWEST_ROUNDS) if briefly else session.rule.trials,
            budget=min(session.rule.budget, self.seconds / 10),
            max_latency=math.inf if under_load else self.goal.budgets.get("latency", math.inf),
            per_item=METRICS[self.goal.objective].higher_is_better,
            drops_slow_cells=speed_decides,
        )
        if columns:
            title = f"{self.confirming.model.label}, confirming"
            reserve = self.seconds * _OVERRUN
            with self._timed("confirming"):
                session.race(Race(title, [*columns.values()], rule, reserve_seconds=reserve))
        killed = self.confirming.forget_killed(chosen)
        self._update()
        return self._confirm(best, briefly) if killed else chosen

    def _with_rivals(self, best: list[Candidate]) -> list[Candidate]:
        """Add the baseline, and the candidates that were confirmed before."""
        beside = [self._baseline(), *(c for c in self.confirmed if c in self._standings.eligible)]
        chosen = list(dict.fromkeys([*best, *filter(None, beside)]))
        if not best[0].target.load.has_queue:
            return chosen
        # Such trials are long and run alone, so none is repeated, and the leader's come first.
        chosen = [c for c in chosen if c is best[0] or c not in self.confirmed]
        while chosen[1:] and self._time_to_confirm(chosen) > self._time_left():
            chosen.pop()
        return chosen

    def _baseline(self) -> Candidate | None:
        """Return the unmodified model on the first runtime that runs it, on its best device."""
        costs = self._standings.costs
        plain = [candidate for candidate in first_candidates(self.families) if candidate in costs]
        same_runtime = [
            candidate for candidate in plain if candidate.target.runtime == plain[0].target.runtime
        ]
        unscreened = next((c for c in self.confirmed if c in first_candidates(self.families)), None)
        return min(same_runtime, key=costs.__getitem__, default=unscreened)

    def _time_left(self) -> float:
        return deadline.left() - self.seconds * _OVERRUN

    def _time_to_confirm(self, chosen: list[Candidate] | None = None) -> float:
        """Estimate the seconds to confirm. The baseline's speed stands in for the reference's."""
        costs, best, total = self._standings.costs, finalists(self._standings), 0.0
        for candidate in chosen or (self._must_confirm(best) if best else []):
            if candidate not in costs:
                continue
            is_close = costs[candidate] < OBVIOUS * costs[best[0]]
            is_quick = not candidate.target.load.has_queue
            rounds = MIN_ROUNDS if is_close and is_quick else FEWEST_ROUNDS
            rounds = 1 if candidate.target.rate == "max" else rounds  # which confirms itself
            total += rounds * self._seconds_of_trial(candidate)
            scored = candidate.family.is_lossy or _REFERENCE_COST * (candidate is self._baseline())
            items_per_s = self._standings.cells[candidate].items_per_s
            total += scored * self.evidence.confirming / (items_per_s or math.inf)
        return total

    def _must_confirm(self, best: list[Candidate]) -> list[Candidate]:
        """List those to keep time for. Where trials are long, the others get what is left."""
        if best[0].target.load.has_queue:
            return best[:1]
        return list(dict.fromkeys(filter(None, [*best, self._baseline()])))

    def _seconds_of_trial(self, candidate: Candidate) -> float:
        settings = self.confirming.model.spec.workload.method(self.confirming.session.settings)
        load = (cell := self._standings.cells[candidate]).spec.load
        cycle = (cell.mean_ms or 0) * max(1, len(cell.shapes)) / 1000
        runs = load.seconds(settings) or load.runs(settings) * cycle + 2
        if cell.capacity_per_s:  # a trial makes about two attempts, and more with a server
            attempts = 4 if candidate.target.is_called else 2
            runs = min(
                runs, attempts * max(settings.duration, SAMPLES_FOR["p99"] / cell.capacity_per_s)
            )
        elif load.fixed_rate:
            runs = settings.duration + 2
        return (cell.cold_start_ms or 0) / 1000 + runs

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.spent[activity] = self.spent.get(activity, 0) + time.monotonic() - start

    def _update(self) -> None:
        confirmed = choose_tuned(self.confirming.results(), self.goal)
        searched = self.screening.results()
        self._standings = Standings(self.families, searched, confirmed, self.goal, self.evidence)

    def _publish(self) -> None:
        baseline = self._baseline()
        runtimes = dict.fromkeys(family.plain.target.runtime_spec.title for family in self.families)
        tried = {c.target.runtime_spec.title for c in (*self._standings.cells, *self.confirmed)}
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
            spent={name: round(seconds) for name, seconds in self.spent.items() if seconds >= 1},
        )
        self.publish(search)


def _preparing(candidates: list[Candidate]) -> str:
    names = list(dict.fromkeys(candidate.family.plain.target.label for candidate in candidates))
    return f"preparing {wording.listing(names)}"


def allowance(seconds: float) -> float:
    """Return the hard time limit for a search that aims to end after `seconds`."""
    return seconds * (1 + _OVERRUN)
