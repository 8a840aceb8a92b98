"""A profiled trial: an ordinary one, beside a second process under the runtime's profiler."""

from math import ceil
from typing import Any

from harness.build.exporter import Exporter
from harness.build.requests import CompleteRecording
from harness.build.work import CellWork, start_worker
from harness.engine.checks import CellOutputs
from harness.engine.trial import RunningTrial
from harness.loads.single_stream.spec import WARMUP_NS, SingleStream, warmup_ns
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.protocol.load import Turn
from harness.results.recording import Recording
from harness.results.records import Failure, Trial
from harness.system.processes.process import Launcher

_SHORTEST_TURN_NS = 40_000_000  # some profiled processes warm up before their first turn only
_MOST_WARMUP_RUNS = 50  # a profiler may record them too, and keep only so many events


def why_not_profiled(target: Target) -> Failure | None:
    if reason := target.runtime_spec.why_not_profiled(target.options):
        remedy = None
    elif target.host != "python":
        reason, remedy = "only the Python host is profiled", "its operators are the same there"
    elif target.scenario != SingleStream():
        reason = "a profile is of one request at a time"
        keys = [f"`{key}`" for key, value in vars(target.scenario).items() if value]
        remedy = f"leave out {' and '.join(keys)}"
    else:
        return None
    return Failure(status="unsupported", reason=reason, remedy=remedy)


class ProfiledTrial(RunningTrial):
    """The two processes alternate, so that drift does not pass for the profiler's slowdown."""

    def __init__(
        self, launcher: Launcher, cell: CellWork, outputs: CellOutputs, exporter: Exporter
    ) -> None:
        super().__init__(launcher, cell, outputs)
        self._launcher, self._exporter = launcher, exporter
        self._runs_left = self._work.settings.average_last
        self._warmups_left = self._work.settings.runs - self._runs_left - 1  # after the first run

    def first_run(self) -> None:
        super().first_run()
        job = self._job | {"task": "profile", "backend": self.cell.target.runtime_spec.profiler}
        self._profiled = start_worker(self._launcher, job, self._work.settings.timeout)
        self.processes.append(self._profiled)
        self._profiled.wait_for("ready")
        self._profiled.suspend()

    def take_turn(self) -> bool:
        if not self._runs_left:
            return False
        warmups, self._warmups_left = self._warmups_left, 0
        if warmups:
            self.run(Turn(warmups, warmup_ns(self, measured=False)))
        runs = min(self._runs_left, ceil(_SHORTEST_TURN_NS / max(1, self.cycle_ns)))
        self.run(Turn(runs, warmup_ns(self, measured=True)))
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
            inputs = self._job["groups"][0]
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
