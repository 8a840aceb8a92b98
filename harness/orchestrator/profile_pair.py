"""One profiled cell: a worker under the profiler, and an ordinary trial to compare it with."""

from contextlib import ExitStack, suppress
from math import ceil
from statistics import fmean
from typing import Any

import psutil

from harness.orchestrator.measuring.trial import SETTLE_NS, RunningTrial
from harness.orchestrator.work import CellWork, ColumnWork, job_for
from harness.results.profiles.nodes import Recording
from harness.results.profiles.summary import summarise
from harness.system.processes.process import OWN_PYTHON, Launcher, Process
from harness.system.stopped import StoppedError

_SHORTEST_TURN_NS = 40_000_000  # OpenVINO's profiled process settles before its first turn only
_MOST_SETTLING_RUNS = 50  # ONNX Runtime records them too, and keeps only so many events
_COMPLETER = Launcher(OWN_PYTHON.command, after=("harness.runtimes.ort.optimised_graph",))


class Pair:
    """Both processes are suspended except during their own turns."""

    def __init__(
        self, launcher: Launcher, cell: CellWork, work: ColumnWork, processes: ExitStack
    ) -> None:
        self.cell, self._work = cell, work
        self._counted = self.runs_left = work.settings.average_last
        self._warmups = work.settings.runs - self._counted
        self._plain = RunningTrial(launcher, cell, work)
        processes.enter_context(self._plain.process)
        self._plain.first_run()
        self._plain.process.suspend()
        self._job = job_for(cell, work.groups, work.settings) | {"task": "profile"}
        self._profiled = processes.enter_context(
            Process(launcher, self._job, work.settings.timeout)
        )
        self._profiled.wait_for("ready")
        self._profiled.suspend()

    @property
    def pids(self) -> list[int]:
        return [self._plain.process.pid, self._profiled.pid]

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return sum(psutil.Process(pid).memory_info().rss for pid in self.pids)
        return 0

    def take_turn(self) -> None:
        """The first turn begins with what is left of the warm-up after the first run."""
        plain = self._plain
        warmups = self._warmups - 1 if self.runs_left == self._counted else 0
        if warmups:
            plain.take_turn(warmups)
        runs = min(self.runs_left, ceil(_SHORTEST_TURN_NS / max(1, plain.cycle_ns)))
        plain.take_turn(runs)
        plain.process.suspend()
        settling = min(_MOST_SETTLING_RUNS, ceil(SETTLE_NS / max(1, plain.cycle_ns)))
        self._profiled.send(f"profile {max(warmups, settling)} {runs}")
        self._profiled.resume()
        self._profiled.wait_for("turn")
        self._profiled.suspend()
        self.runs_left -= runs

    def finish(self) -> tuple[dict[str, Any], Recording]:
        """Fields of a ProfiledCell, and what they were made from."""
        trial, _ = self._plain.finish(machine="", round=0, block=None)
        recording = self._recording()
        fields: dict[str, Any] = {
            "status": "ok",
            "actual": trial.actual,
            "warmup_runs": self._warmups,
            "startup_ms": trial.phases_ms,
            "unprofiled_ms": fmean(trial.samples_ns[self._warmups :]) / 1e6,
            **outcome(recording, self._counted),
        }
        if recording.runs:
            comparable_ms = fields["run_ms"]
            if self._work.settings.mode == "full":  # a trial releases its outputs off the clock
                comparable_ms -= fields["outside_ms"]["release_outputs"]
            fields["slowdown"] = comparable_ms / fields["unprofiled_ms"]
        return fields, recording

    def _recording(self) -> Recording:
        process = self._profiled
        process.send("finish")
        process.resume()
        process.wait_for("result")
        process.end()
        file, graph = process.folder / "recording.json", process.folder / "optimised.onnx"
        problem = None
        if graph.exists():
            job = {"recording": file, "graph": graph, "inputs": self._job["groups"][0]}
            try:
                with Process(_COMPLETER, job, self._work.settings.timeout) as completer:
                    completer.wait_for("result")
            except StoppedError as error:
                problem = f"costs are unknown, as the optimised graph cannot be read: {error}"
        recording = Recording.model_validate_json(file.read_bytes())
        if problem:
            recording.notes.append(problem)
            for node in recording.nodes:
                node.inputs = []
        return recording


def outcome(recording: Recording, asked: int) -> dict[str, Any]:
    """The recording's figures, saying so where it holds fewer runs than were made."""
    if not recording.runs:
        return {
            "status": "failed",
            "reason": "the runtime cut the profile short before any run that counts",
            "remedy": "use fewer --runs",
            "cut_short": True,
        }
    fields = summarise(recording)
    if recording.runs < asked:
        fields["cut_short"] = True
        fields["notes"].append(
            f"the runtime cut the profile short: it covers {recording.runs} of {asked} runs"
        )
    return fields
