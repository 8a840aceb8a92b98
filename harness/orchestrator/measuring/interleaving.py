"""One round of a column: CPU cells are interleaved run by run, and the others run alone."""

import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from harness.orchestrator.launch import launchers_for
from harness.orchestrator.measuring.outputs import CellOutputs
from harness.orchestrator.measuring.profiled_trial import ProfiledTrial
from harness.orchestrator.measuring.readback import in_context
from harness.orchestrator.measuring.trial import RunningTrial
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.work import CellWork, ColumnWork
from harness.results.records import Stopped, Trial
from harness.system.cache import Cache
from harness.system.disks import disk_error
from harness.system.hardware.conditions import LoadMeter, power_saving
from harness.system.hardware.machine import available_memory
from harness.system.processes import signals
from harness.system.progress import Progress
from harness.system.stamps import check_unchanged
from harness.system.stopped import StoppedError

Outcome = tuple[Trial | Stopped, str]  # with its log

_MOST_RESIDENT = 32
_HEADROOM = 1.5


@dataclass
class Rounds:
    """Makes a column's rounds, and remembers what each cell needs of the memory."""

    work: ColumnWork
    machine: str
    cache: Cache
    progress: Progress
    emit: Callable[[list[Outcome]], None]
    _alone: set[str] = field(default_factory=set)  # those that ran out of memory in a group
    _peaks: dict[str, int] = field(default_factory=dict)
    _outputs: dict[str, CellOutputs] = field(default_factory=dict)

    def run(self, cells: list[CellWork], number: int, title: str) -> None:
        """One trial of each cell. One that runs out of memory in a group is tried again alone."""
        waiting = sorted(cells, key=lambda cell: not self._is_interleaved(cell))
        while waiting:
            pauses = signals.pauses()
            with ExitStack() as processes:
                group = _InterleavedGroup(self, processes, title)
                started = group.start(waiting)
                group.measure(number, pauses)
            if signals.pauses() != pauses:
                self.progress.notice("paused while measuring, so those trials are made again")
                continue
            again = group.out_of_memory() if len(started) > 1 else []
            self._alone.update(again)
            self.emit([each for each in group.outcomes if each[0].target not in again])
            waiting = waiting[len(started) :] + [c for c in started if c.target.label in again]

    def _is_interleaved(self, cell: CellWork) -> bool:
        target = cell.target
        able = target.on_cpu and target.scenario.interleaves and target.label not in self._alone
        return able and self.work.settings.schedule == "turns"

    def start_trial(self, cell: CellWork) -> RunningTrial:
        launcher = launchers_for(cell.target, self.cache, self.progress).trial
        outputs = self._outputs.setdefault(cell.target.label, CellOutputs(self.work))
        if not self.work.profiled:
            return RunningTrial(launcher, cell, outputs)
        exporter = Exporter(self.cache, self.progress, self.work.settings.timeout)
        return ProfiledTrial(launcher, cell, outputs, exporter)

    def can_join(self, cell: CellWork, resident: list[RunningTrial]) -> bool:
        """Whether the cell may be interleaved with these, and there is memory for it."""
        if not all(map(self._is_interleaved, [cell, *(trial.cell for trial in resident)])):
            return False
        for trial in resident:
            with suppress(psutil.Error):
                rss = sum(psutil.Process(each.pid).memory_info().rss for each in trial.processes)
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
                trial = self._processes.enter_context(rounds.start_trial(cell))
                self._resident.append(trial)
                trial.first_run()
        return waiting

    def measure(self, number: int, pauses: int) -> None:
        """Let them take turns, each time in a new order, and keep their records."""
        if not self._resident:
            return
        together = len(self._resident) > 1
        labels = ", ".join(trial.cell.target.label for trial in self._resident)
        self._rounds.progress.stage(f"{self._title}: timing {labels}")
        meter = LoadMeter([each.pid for trial in self._resident for each in trial.processes])
        unfinished = list(self._resident)
        while unfinished:
            order, unfinished = random.sample(unfinished, len(unfinished)), []
            for trial in order:
                if signals.pauses() != pauses:
                    return
                trial.interleaved = together
                with self._stopping(trial.cell, loading=False):
                    unfinished += [trial] if trial.take_turn() else []
        shared = {
            "machine": self._rounds.machine,
            "round": number,
            "block": uuid.uuid4().hex[:16] if together else None,
            "other_load": meter.other_load(),
            "power_saving": power_saving(),
        }
        for trial in list(self._resident):
            if not number and any(group.others for group in self._work.groups):
                self._rounds.progress.stage(f"{self._title}: checking {trial.cell.target.label}")
            with self._stopping(trial.cell):
                record, log = trial.finish(**shared)
                self._rounds.note_peak(trial.cell, record.rss_bytes["peak"])
                self.outcomes.append((record, log))

    def out_of_memory(self) -> list[str]:
        stopped = (record for record, _ in self.outcomes if isinstance(record, Stopped))
        return [each.target for each in stopped if each.failure.status == "out_of_memory"]

    @contextmanager
    def _stopping(self, cell: CellWork, loading: bool = True) -> Iterator[None]:
        """A failure ends this cell, and the others go on."""
        try:
            try:
                yield
            except OSError as error:
                raise disk_error(error, None, "check") from error
            finally:  # a change also explains a failure
                if loading:
                    check_unchanged(self._work.sources)
        except StoppedError as error:
            for trial in [trial for trial in self._resident if trial.cell is cell]:
                self._resident.remove(trial)
                trial.close()
            record = Stopped(
                machine=self._rounds.machine,
                model=self._work.model,
                batch_size=self._work.batch_size,
                target=cell.target.label,
                failure=in_context(error, cell, self._work).failure,
            )
            self.outcomes.append((record, error.log))
