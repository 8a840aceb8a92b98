"""One round of a column: CPU cells take turns run by run, and the others run alone."""

import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from harness.orchestrator.launch import launchers_for
from harness.orchestrator.measuring.readback import in_context
from harness.orchestrator.measuring.trial import RunningTrial
from harness.orchestrator.work import CellWork, ColumnWork
from harness.results.records import Stopped, Trial
from harness.system.cache import Cache
from harness.system.hardware.conditions import LoadMeter, power_saving
from harness.system.hardware.machine import available_memory
from harness.system.processes import signals
from harness.system.progress import Progress
from harness.system.stopped import StoppedError

Outcome = tuple[Trial | Stopped, str]  # with its log

_MOST_TURNS = 100  # with more runs than this, a turn holds several
_TURNS_ALONE = 4  # just enough to see whether memory grows
_MOST_RESIDENT = 32
_HEADROOM = 1.5


@dataclass
class Rounds:
    work: ColumnWork
    machine: str
    cache: Cache
    progress: Progress
    emit: Callable[[list[Outcome]], None]
    _alone: set[str] = field(default_factory=set)  # those that ran out of memory in company
    _peaks: dict[str, int] = field(default_factory=dict)

    def run(self, cells: list[CellWork], number: int, title: str) -> None:
        waiting = sorted(cells, key=lambda cell: not self._takes_turns(cell))
        while waiting:
            pauses = signals.pauses()
            with ExitStack() as processes:
                company = _InterleavedGroup(self, processes, title)
                started = company.start(waiting)
                company.measure(number, pauses)
            if signals.pauses() != pauses:
                self.progress.notice("paused while measuring, so those trials are made again")
                continue
            again = company.crowded_out() if len(started) > 1 else []
            self._alone.update(again)
            self.emit([each for each in company.outcomes if each[0].target not in again])
            waiting = waiting[len(started) :] + [c for c in started if c.target.label in again]

    def _takes_turns(self, cell: CellWork) -> bool:
        target = cell.target
        shares = target.on_cpu and not target.concurrency and target.label not in self._alone
        return shares and self.work.settings.schedule == "turns"

    def can_join(self, cell: CellWork, resident: list[RunningTrial]) -> bool:
        if not all(map(self._takes_turns, [cell, *(trial.cell for trial in resident)])):
            return False
        for trial in resident:
            with suppress(psutil.Error):
                rss = psutil.Process(trial.process.pid).memory_info().rss
                self.note_peak(trial.cell, rss)
        # A runtime may free its working memory between runs, so leave room for any one's peak.
        largest = max(self._peaks.values(), default=0)
        needed = self._peaks.get(cell.target.label, largest) * _HEADROOM
        return len(resident) < _MOST_RESIDENT and available_memory() > max(needed, largest)

    def note_peak(self, cell: CellWork, peak: int | None) -> None:
        label = cell.target.label
        self._peaks[label] = max(self._peaks.get(label, 0), peak or 0)


class _InterleavedGroup:
    """The trials that are resident together. All but one of them are suspended at any time."""

    def __init__(self, rounds: Rounds, processes: ExitStack, title: str) -> None:
        self._rounds, self._work, self._processes = rounds, rounds.work, processes
        self._title = title
        self._resident: list[RunningTrial] = []
        self.outcomes: list[Outcome] = []

    def start(self, waiting: list[CellWork]) -> list[CellWork]:
        """Start as many as may be together, one after another, and return those."""
        rounds = self._rounds
        for count, cell in enumerate(waiting):
            if count and not rounds.can_join(cell, self._resident):
                return waiting[:count]
            rounds.progress.stage(f"{self._title}: starting {cell.target.label}")
            with self._stopping(cell):
                launcher = launchers_for(cell.target, rounds.cache, rounds.progress).trial
                trial = RunningTrial(launcher, cell, self._work)
                self._processes.enter_context(trial.process)
                trial.first_run()
                trial.process.suspend()
                self._resident.append(trial)
        return waiting

    def measure(self, number: int, pauses: int) -> None:
        if not self._resident:
            return
        together = len(self._resident) > 1
        labels = ", ".join(trial.cell.target.label for trial in self._resident)
        self._rounds.progress.stage(f"{self._title}: timing {labels}")
        meter = LoadMeter([trial.process.pid for trial in self._resident])
        for runs in self._turns(_MOST_TURNS if together else _TURNS_ALONE):
            for trial in random.sample(self._resident, len(self._resident)):
                if signals.pauses() != pauses:
                    return
                with self._stopping(trial.cell):
                    trial.serve() if trial.cell.target.concurrency else trial.take_turn(runs)
                    if together:
                        trial.process.suspend()
        shared = {
            "machine": self._rounds.machine,
            "round": number,
            "block": uuid.uuid4().hex[:16] if together else None,
            "other_load": meter.other_load(),
            "power_saving": power_saving(),
        }
        for trial in list(self._resident):
            with self._stopping(trial.cell):
                record, log = trial.finish(**shared)
                self._rounds.note_peak(trial.cell, record.rss_bytes["peak"])
                self.outcomes.append((record, log))

    def crowded_out(self) -> list[str]:
        stopped = (record for record, _ in self.outcomes if isinstance(record, Stopped))
        return [each.target for each in stopped if each.failure.status == "out_of_memory"]

    def _turns(self, most: int) -> list[int]:
        """The runs after the first, spread evenly over turns."""
        if self._resident[0].cell.target.concurrency:
            return [1]
        left = self._work.settings.runs - 1
        count = min(left, most)
        return [(left + turn) // count for turn in range(count)]

    @contextmanager
    def _stopping(self, cell: CellWork) -> Iterator[None]:
        """A failure ends this cell, and the others go on."""
        try:
            yield
        except StoppedError as error:
            self._resident = [trial for trial in self._resident if trial.cell is not cell]
            record = Stopped(
                machine=self._rounds.machine,
                model=self._work.model,
                batch_size=self._work.batch_size,
                target=cell.target.label,
                failure=in_context(error, cell, self._work).failure,
            )
            self.outcomes.append((record, error.log))
