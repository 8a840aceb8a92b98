"""Implement `harness profile`: each cell runs one ordinary trial beside a profiled process."""

from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from harness import registry
from harness.build.cells import PlannedCell, PreparedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.requests import CompleteRecording
from harness.build.workers import start_worker
from harness.engine.checks import CellChecks
from harness.engine.session import Executor, FinishedRun, Session, run_session
from harness.engine.trial import RunningTrial
from harness.loads.single_stream.spec import WARMUP_NS, SingleStream, warmup_ns
from harness.matrix.matrix import Matrix
from harness.protocol.failures import CellError
from harness.protocol.load import Turn
from harness.results.recording import Recording
from harness.results.records import Failure, Trial
from harness.system.cache import Cache
from harness.system.progress import Progress

_SHORTEST_TURN_NS = 40_000_000  # some profiled processes warm up before their first turn only
_MOST_WARMUP_RUNS = 50  # a profiler may record them too, and keep only so many events


def profile_matrix(
    matrix: Matrix, executor: Executor, out: Path | None, resume: bool = False
) -> FinishedRun:
    # The first run never counts here, even where the grid would count it.
    runs = max(matrix.settings.runs, matrix.settings.average_last + 1)
    matrix = replace(matrix, settings=matrix.settings.replace(runs=runs, trials=1))
    return run_session("profile", _profile, matrix, executor, out, resume)


def _profile(session: Session) -> None:
    columns = session.columns(*session.surveys)
    for cell in (cell for column in columns for cell in column.runnable):
        cell.failure = _why_not_profiled(cell)
    session.lay_out(columns)
    columns = [column for column in columns if column.runnable]
    for number, column in enumerate(columns, 1):
        session.progress.position = f"[{number}/{len(columns)}] "
        if prepared := session.prepare(column, checked=False):
            _keep_commonest_shape(prepared)
            session.race(replace(session.race_of(prepared), trial_class=ProfiledTrial))


def _keep_commonest_shape(column: PreparedColumn) -> None:
    """Keep only the column's most frequent shape, since operator costs depend on the shape."""
    weights = [group.info.weight for group in column.groups]
    number = weights.index(max(weights))
    column.groups = [column.groups[number]]
    column.record = column.record and column.record.replace(groups=[column.groups[0].info])
    for cell in column.cells:
        cell.inputs = cell.inputs and [cell.inputs[number]]


def _why_not_profiled(cell: PlannedCell) -> Failure | None:
    target, workload = cell.target, cell.info.workload
    if reason := target.runtime_spec.why_not_profiled(target.options):
        remedy = None
    elif target.served:
        reason, remedy = "a server is not profiled", "leave out `served`"
    elif target.host != "python":
        reason, remedy = "only the Python host is profiled", "its operators are the same there"
    elif target.load != SingleStream() or workload.key:
        reason = "a profile is of one request at a time, and of one forward pass"
        keys = [f"`{key}`" for key, value in registry.request_keys(cell.info).items() if value]
        remedy = f"leave out {' and '.join(keys)}"
    else:
        return None
    return Failure(status="unsupported", reason=reason, remedy=remedy)


class ProfiledTrial(RunningTrial):
    """Alternates a plain and a profiled process, so drift is not mistaken for overhead."""

    def __init__(
        self, cell: PreparedCell, checks: CellChecks, round: int, cache: Cache, progress: Progress
    ) -> None:
        super().__init__(cell, checks, round, cache, progress)
        settings = self.column.settings
        self._exporter = Exporter(cache, progress, settings.timeout)
        self._runs_left = settings.average_last
        self._warmups_left = settings.runs - self._runs_left - 1  # after the first run

    def first_run(self) -> None:
        super().first_run()
        job = self.job | {"task": "profile", "backend": self.cell.target.runtime_spec.profiler}
        self._profiled = start_worker(self.launcher, job, self.column.settings.timeout)
        self.processes.append(self._profiled)
        self._profiled.wait_for("ready")
        self._profiled.suspend()

    def take_turn(self) -> bool:
        if not self._runs_left:
            return False
        warmups, self._warmups_left = self._warmups_left, 0
        if warmups:
            self.run(Turn(warmups, warmup_ns(self, warmups, measured=False)))
        runs = min(self._runs_left, ceil(_SHORTEST_TURN_NS / max(1, self.cycle_ns)))
        self.run(Turn(runs, warmup_ns(self, runs)))
        self.process.suspend()
        warmups = max(warmups, min(_MOST_WARMUP_RUNS, ceil(WARMUP_NS / max(1, self.cycle_ns))))
        self._profiled.send(f"profile {warmups} {runs}")
        self._profiled.resume()
        self._profiled.wait_for("turn")
        self._profiled.suspend()
        self._runs_left -= runs
        return True

    def finish(self, **shared: Any) -> tuple[Trial, str]:
        return super().finish(recording=self._recording(), **shared)

    def _recording(self) -> Recording:
        process = self._profiled
        process.send("finish")
        process.resume()
        process.wait_for("result")
        process.end()
        file = process.folder / "recording.json"
        recording = Recording.model_validate_json(file.read_bytes())
        if completer := self.cell.target.runtime_spec.profile_completer:
            inputs = self.job["groups"][0]
            task = CompleteRecording(completer=completer, recording=file, inputs=inputs)
            try:
                return self._exporter.fresh(task, Recording, "reading the optimised graph")[0]
            except CellError as error:
                recording.notes.append(
                    f"costs are unknown, as the optimised graph cannot be read: {error}"
                )
                for node in recording.nodes:
                    node.inputs = []
        return recording
