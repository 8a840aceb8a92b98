"""Run one round: CPU cells are interleaved run by run, and the others run alone."""

import math
import random
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import psutil

from harness.build.cells import PreparedCell, PreparedColumn
from harness.engine.called import RemoteTrial, ServedTrial
from harness.engine.checks import CellChecks
from harness.engine.trial import RunningTrial, explain_error
from harness.loads.single_stream.spec import warmup_ns
from harness.protocol.failures import CellError
from harness.protocol.load import Turn
from harness.results.records import Failure, Stopped, Trial
from harness.system.cache import Cache
from harness.system.disks import disk_error
from harness.system.hardware.conditions import LoadMeter, power_saving
from harness.system.hardware.machine import available_memory
from harness.system.processes import signals
from harness.system.processes.trees import members
from harness.system.progress import Progress
from harness.system.stamps import check_unchanged

Outcome = tuple[Trial | Stopped, str]  # with its log
Emit = Callable[[list[Outcome]], None]

_MOST_RESIDENT = 32
_HEADROOM = 1.5  # free memory must exceed a new trial's peak by this factor
_CLOSE = 1.3  # a trial within this factor of the round's fastest gets extra turns
_EXTRA_NS_PER_TRIAL = 1_200_000_000
_TURN_NS = 120_000_000  # long enough to outweigh a turn's warm-up, and short enough to cancel drift
_MOST_TURNS = 20


@dataclass(eq=False)
class Entrant:
    """Holds a cell in a race, with its output checks and its memory use so far."""

    cell: PreparedCell
    checks: CellChecks
    alone: bool = False  # it ran out of memory in a group
    peak: int = 0  # bytes

    @property
    def column(self) -> PreparedColumn:
        return self.checks.column

    @property
    def interleaves(self) -> bool:
        able = self.cell.target.interleaves and not self.alone
        return able and self.column.settings.schedule == "turns"


@dataclass
class Rounds:
    """Runs rounds on one machine."""

    cache: Cache
    progress: Progress
    trial_class: type[RunningTrial]
    # A runtime may free its working memory between runs, so there must be room for any one's peak.
    largest_peak: int = 0

    def run(
        self,
        entrants: list[Entrant],
        number: int,
        title: str,
        emit: Emit,
    ) -> None:
        """Run one trial of each entrant. One that runs out of memory in a group is rerun alone."""
        waiting = sorted(entrants, key=lambda entrant: not entrant.interleaves)
        self.progress.stage(f"{title}: {_labels(waiting)}")
        while waiting:
            pauses = signals.pauses()
            with ExitStack() as processes:
                group = _InterleavedGroup(self, processes, title)
                started = group.start(waiting, number)
                group.measure(number, pauses)
            if signals.pauses() != pauses:
                self.progress.notice("paused while measuring, so those trials are made again")
                continue
            again = group.out_of_memory() if len(started) > 1 else []
            for entrant in again:
                entrant.alone = True
            emit([outcome for entrant, outcome in group.outcomes.items() if entrant not in again])
            waiting = waiting[len(started) :] + again

    def start_trial(self, entrant: Entrant, number: int) -> RunningTrial:
        target = entrant.cell.target
        kind = ServedTrial if target.served else RemoteTrial if target.url else self.trial_class
        return kind(entrant.cell, entrant.checks, number, self.cache, self.progress)

    def can_join(self, entrant: Entrant, resident: dict[Entrant, RunningTrial]) -> bool:
        """Say whether the entrant can interleave with the running trials, and fits in memory."""
        if not all(member.interleaves for member in (entrant, *resident)):
            return False
        for other, trial in resident.items():
            with suppress(psutil.Error):
                rss = sum(
                    psutil.Process(process.pid).memory_info().rss for process in trial.processes
                )
                self.note_peak(other, rss)
        needed = max((entrant.peak or self.largest_peak) * _HEADROOM, self.largest_peak)
        return len(resident) < _MOST_RESIDENT and available_memory() > needed

    def note_peak(self, entrant: Entrant, peak: int | None) -> None:
        entrant.peak = max(entrant.peak, peak or 0)
        self.largest_peak = max(self.largest_peak, entrant.peak)


class _InterleavedGroup:
    """Holds trials that are in memory together. All but one are suspended at any time."""

    def __init__(self, rounds: Rounds, processes: ExitStack, title: str) -> None:
        self._rounds, self._processes, self._title = rounds, processes, title
        self._resident: dict[Entrant, RunningTrial] = {}
        self.outcomes: dict[Entrant, Outcome] = {}

    def start(self, waiting: list[Entrant], number: int) -> list[Entrant]:
        """Start as many as may be together, one after another, and return those."""
        for count, entrant in enumerate(waiting):
            if count and not self._rounds.can_join(entrant, self._resident):
                return waiting[:count]
            self._show("starting", entrant)
            with self._catch_failure(entrant):
                trial = self._processes.enter_context(self._rounds.start_trial(entrant, number))
                self._resident[entrant] = trial
                trial.first_run()
        return waiting

    def measure(self, number: int, pauses: int) -> None:
        """Let them take turns, and keep their records."""
        if not self._resident:
            return
        together = len(self._resident) > 1
        self._show("timing", *self._resident)
        trials = self._resident.values()
        for trial in trials:
            trial.interleaved = together
        pids = (process.pid for trial in trials for process in trial.processes)
        meter = LoadMeter([member.pid for pid in pids for member in members(pid)])
        self._take_turns(pauses)
        for trial, turns in extra_turns(list(trials), is_first=not number).items():
            trial.extend(turns)
        self._take_turns(pauses)
        if signals.pauses() != pauses:
            return
        shared = {
            "round": number,
            "block": uuid.uuid4().hex[:16] if together else None,
            "other_load": meter.other_load(),
            "power_saving": power_saving(),
        }
        for entrant, trial in list(self._resident.items()):
            if not number and any(group.others for group in entrant.column.groups):
                self._show("scoring" if entrant.column.scoring else "checking", entrant)
            with self._catch_failure(entrant):
                record, _ = self.outcomes[entrant] = trial.finish(**shared)
                self._rounds.note_peak(entrant, record.rss_bytes.get("peak"))

    def out_of_memory(self) -> list[Entrant]:
        return [
            entrant
            for entrant, (record, _) in self.outcomes.items()
            if isinstance(record, Stopped) and record.failure.status == "out_of_memory"
        ]

    def _take_turns(self, pauses: int) -> None:
        """Give each trial a turn, in a new random order each pass, until none has a turn left."""
        unfinished = list(self._resident)
        while unfinished:
            order, unfinished = random.sample(unfinished, len(unfinished)), []
            shortest = min(self._resident[entrant].cycle_ns for entrant in order)
            for entrant in order:
                self._resident[entrant].shortest_cycle_ns = shortest
                if signals.pauses() != pauses:
                    return
                with self._catch_failure(entrant, check_sources=False):
                    unfinished += [entrant] if self._resident[entrant].take_turn() else []

    def _show(self, step: str, *entrants: Entrant) -> None:
        self._rounds.progress.detail(f"{self._title}: {step} {_labels(entrants)}")

    @contextmanager
    def _catch_failure(self, entrant: Entrant, check_sources: bool = True) -> Iterator[None]:
        """Record a failure inside the block as this cell's outcome, and let the others go on."""
        try:
            try:
                yield
            except OSError as error:
                raise disk_error(error, None, "check") from error
            finally:  # a change also explains a failure
                check_unchanged(entrant.column.sources if check_sources else {})
        except CellError as error:
            if trial := self._resident.pop(entrant, None):
                trial.close()
            explain_error(error, entrant.cell, entrant.column)
            record = Stopped.of(entrant.cell.key, Failure.of(error))
            self.outcomes[entrant] = record, error.log


def _labels(entrants: Iterable[Entrant]) -> str:
    return ", ".join(dict.fromkeys(entrant.cell.target.label for entrant in entrants))


def extra_turns(trials: list[RunningTrial], is_first: bool) -> dict[RunningTrial, list[Turn]]:
    """Plan equal extra turns for the trials near the fastest, so they span the same time."""
    usual = {trial: median(trial.cycles_ns) for trial in trials if trial.room and trial.cycles_ns}
    fastest = max(1, min(usual.values(), default=0))
    close = [trial for trial, cycle in usual.items() if cycle <= fastest * _CLOSE]
    if len(close) < 2:
        return {}
    runs = min(max(2, math.ceil(_TURN_NS / fastest)), close[0].room // _MOST_TURNS)
    budget_ns = _EXTRA_NS_PER_TRIAL / (2 if is_first else 1)  # the user waits for a first figure
    count = min(_MOST_TURNS, int(budget_ns / (runs * fastest)))
    return {trial: [Turn(runs, warmup_ns(trial, runs))] * count for trial in close}
