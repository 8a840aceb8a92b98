"""A whole profile: prepare each column as a run does, and let its cells take turns."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness import __version__
from harness.matrix.matrix import Matrix
from harness.matrix.targets import RUNTIMES, Target
from harness.orchestrator.launch import launchers_for
from harness.orchestrator.measuring.readback import in_context
from harness.orchestrator.plan import Column, plan_columns, targets_in_use
from harness.orchestrator.preparing.describe import describe_models
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.prepare import prepare_column
from harness.orchestrator.probe import probe
from harness.orchestrator.profile_pair import Pair
from harness.orchestrator.recording.folder import check_usable, default_folder, file_stem
from harness.orchestrator.recording.privacy import Scrubber
from harness.orchestrator.work import CellWork, ColumnWork
from harness.report import wording
from harness.report.profile import write_profile
from harness.results.profiles.records import Profile, ProfiledCell
from harness.results.profiles.trace import trace_json
from harness.results.records import Failure
from harness.system.cache import Cache
from harness.system.hardware.conditions import LoadMeter, machine_reserved
from harness.system.hardware.machine import available_memory, describe_machine
from harness.system.processes import signals
from harness.system.progress import Progress
from harness.system.stopped import StoppedError

_HAVE_PROFILERS = ("torch", "ort", "openvino")
_HEADROOM = 1.5
_MOST_PAIRS = 16
_BUSY_CPUS = 0.5


@dataclass(frozen=True)
class Profiling:
    profile: Profile
    folder: Path
    interrupted: bool = False
    problem: str | None = None  # why the profile is not where it was to go


def profile_matrix(matrix: Matrix, out: Path | None, progress: Progress) -> Profiling:
    name = f"{Path(matrix.document.name).stem}_profile"
    check_usable(out or default_folder(name))
    cache = Cache(progress)
    exporter = Exporter(cache, progress, matrix.settings.timeout)
    with signals.handled(), machine_reserved(progress):
        models = describe_models(matrix, exporter)
        probed = probe(targets_in_use(matrix, models), cache, progress)
        columns = plan_columns(matrix, models, probed)
        folder = out or default_folder(name)
        check_usable(folder)  # again: another command may have taken it while we waited
        folder.mkdir(parents=True, exist_ok=True)
        scrubber = Scrubber.of(matrix, cache.root)
        sheets = [_ColumnProfile(column, exporter, folder, scrubber) for column in columns]
        interrupted, problem = False, None
        try:
            for number, sheet in enumerate(sheets, 1):
                progress.position = f"[{number}/{len(sheets)}] "
                sheet.measure(matrix)
        except KeyboardInterrupt:
            interrupted = True
        progress.position = ""
        profile = Profile(
            harness=__version__,
            machine=describe_machine(),
            mode=matrix.settings.mode,
            cells=[cell for sheet in sheets for cell in sheet.cells.values()],
        )
        try:
            write_profile(profile, folder)
        except OSError as error:
            problem = f"cannot write to {folder}: {error.strerror}"
        return Profiling(profile, folder, interrupted, problem)


def _why_not(target: Target) -> Failure | None:
    if target.runtime not in _HAVE_PROFILERS:
        reason, remedy = f"{RUNTIMES[target.runtime].title}'s profiler is not read", None
    elif target.host != "python":
        reason, remedy = "only the Python host is profiled", "its operators are the same there"
    elif target.concurrency:
        reason, remedy = "a profile is of one request at a time", "leave out `concurrency`"
    else:
        return None
    return Failure(status="unsupported", reason=reason, remedy=remedy)


def _about_load(cpus: float | None) -> list[str]:
    if cpus is None or cpus < _BUSY_CPUS:
        return []
    return [f"other programs kept {cpus:.1f} CPUs busy meanwhile; stop them and profile again"]


class _ColumnProfile:
    def __init__(
        self, column: Column, exporter: Exporter, folder: Path, scrubber: Scrubber
    ) -> None:
        self._column, self._exporter = column, exporter
        self._folder, self._scrubber = folder, scrubber
        self._targets, self._notes = list[Target](), list[str]()
        self.cells: dict[str, ProfiledCell] = {}
        for cell in column.cells:
            failure = cell.failure or _why_not(cell.target)
            if not failure:
                self._targets.append(cell.target)
            unreached = Failure(status="skipped", reason="not reached before the interruption")
            self._stop(cell.target.label, failure or unreached, cell.log)

    def measure(self, matrix: Matrix) -> None:
        column, settings = self._column, matrix.settings
        if not self._targets or not column.described:
            return
        # A process's first run never counts, even where the grid would count it.
        runs = max(settings.runs, settings.average_last + 1)
        prepared = prepare_column(
            self._exporter, settings.model_copy(update={"runs": runs}), column.described,
            column.batch_size, self._targets, with_reference=False,
        )  # fmt: skip
        for label, error in prepared.stopped.items():
            self._stop(label, error.failure, error.log)
        work = self._with_one_group(prepared.work)
        waiting = sorted(work.cells, key=lambda cell: not cell.target.on_cpu)
        while waiting:
            pauses = signals.pauses()
            with ExitStack() as processes:
                started, pairs = self._start(waiting, work, processes)
                meter = LoadMeter([pid for pair in pairs.values() for pid in pair.pids])
                self._take_turns(pairs, work)
                notes = [*self._notes, *_about_load(meter.other_load())]
                if signals.pauses() != pauses:
                    self._exporter.progress.notice("paused while profiling, so it is done again")
                    continue
                for pair in pairs.values():
                    with self._stopping(pair.cell, work):
                        self._finish(pair, work, notes)
            waiting = waiting[started:]

    def _with_one_group(self, work: ColumnWork) -> ColumnWork:
        """An operator's cost is that of one shape: the commonest."""
        if len(work.groups) > 1:
            chosen = max(range(len(work.groups)), key=lambda at: work.groups[at].info.weight)
            work.groups = [work.groups[chosen]]
            for cell in work.cells:
                cell.inputs = cell.inputs and [cell.inputs[chosen]]
            self._notes.append(f"profiled at {wording.dims(work.groups[0].info.dims)} alone")
        return work

    def _start(
        self, waiting: list[CellWork], work: ColumnWork, processes: ExitStack
    ) -> tuple[int, dict[str, Pair]]:
        """Start as many as may take turns together: CPU cells, while there is memory."""
        pairs: dict[str, Pair] = {}
        cache, progress = self._exporter.cache, self._exporter.progress
        for count, cell in enumerate(waiting):
            largest = max((pair.resident_bytes() for pair in pairs.values()), default=0)
            shares = cell.target.on_cpu and work.settings.schedule == "turns"
            fits = len(pairs) < _MOST_PAIRS and available_memory() > largest * _HEADROOM
            if pairs and not (shares and fits):
                return count, pairs
            progress.stage(f"{work.title}: starting {cell.target.label}")
            with self._stopping(cell, work), ExitStack() as own:
                launcher = launchers_for(cell.target, cache, progress).trial
                pairs[cell.target.label] = Pair(launcher, cell, work, own)
                processes.enter_context(own.pop_all())
        return len(waiting), pairs

    def _take_turns(self, pairs: dict[str, Pair], work: ColumnWork) -> None:
        """A pair that fails is taken out."""
        if pairs:
            self._exporter.progress.stage(f"{work.title}: profiling {', '.join(pairs)}")
        while unfinished := [label for label, pair in pairs.items() if pair.runs_left]:
            for label in random.sample(unfinished, len(unfinished)):
                pair = pairs.pop(label)
                with self._stopping(pair.cell, work):
                    pair.take_turn()
                    pairs[label] = pair

    def _finish(self, pair: Pair, work: ColumnWork, notes: list[str]) -> None:
        label = pair.cell.target.label
        fields, recording = pair.finish()
        fields["notes"] = self._scrubber.data([*fields.get("notes", []), *notes])
        if recording.spans:
            trace = trace_json(f"{work.title}, {label}", recording.spans)
            fields["trace"] = self._filed("traces", label, ".json", trace)
        self._record(label, **fields)

    @contextmanager
    def _stopping(self, cell: CellWork, work: ColumnWork) -> Iterator[None]:
        try:
            yield
        except StoppedError as error:
            self._stop(cell.target.label, in_context(error, cell, work).failure, error.log)

    def _stop(self, label: str, failure: Failure, log: str) -> None:
        fields = self._scrubber.data(failure.model_dump(include={"status", "reason", "remedy"}))
        if log.strip():
            fields["log"] = self._filed("logs", label, ".log", self._scrubber.text(log))
        self._record(label, **fields)

    def _record(self, label: str, **fields: object) -> None:
        place = {"model": self._column.model, "batch_size": self._column.batch_size}
        self.cells[label] = ProfiledCell.model_validate({**place, "target": label, **fields})

    def _filed(self, kind: str, label: str, suffix: str, text: str) -> str | None:
        name = f"{kind}/{file_stem(self._column.model, self._column.batch_size, label)}{suffix}"
        with suppress(OSError):  # the figures matter more
            (self._folder / kind).mkdir(exist_ok=True)
            (self._folder / name).write_text(text, encoding="utf-8")
            return name
        return None
