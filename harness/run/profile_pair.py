"""One profiled cell: a worker under the profiler, and an ordinary trial to compare it with."""

from contextlib import ExitStack, suppress
from math import ceil
from statistics import fmean
from typing import Any

import psutil

from harness.profile.nodes import Recording
from harness.profile.summary import summarise
from harness.run.measuring.trial import RunningTrial
from harness.run.processes.process import OWN_PYTHON, Launcher, Process
from harness.run.stopped import StoppedError
from harness.run.work import CellWork, ColumnWork, job_for

# Untimed settling runs cannot be told from others in OpenVINO's counters. Instead a turn lasts
# long enough for its cold start not to matter.
_SHORTEST_TURN_NS = 40_000_000
_COMPLETER = Launcher(OWN_PYTHON.command, after=("harness.export.optimised",))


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
        self._cycle_ns = self._plain.process.wait_for("ready")["cycle_ns"]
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
        plain, warmups = self._plain.process, self._warmups - 1
        first = self.runs_left == self._counted
        plain.resume()
        if first and warmups:
            self._cycle_ns = _command(plain, f"run {warmups} 0")["cycle_ns"]
        runs = min(self.runs_left, ceil(_SHORTEST_TURN_NS / max(1, self._cycle_ns)))
        self._cycle_ns = _command(plain, f"run {runs} 0")["cycle_ns"]
        plain.suspend()
        self._profiled.resume()
        if first:
            _command(self._profiled, f"warm {warmups}")
        _command(self._profiled, f"run {runs}")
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


def _command(process: Process, command: str) -> dict[str, Any]:
    process.send(command)
    return process.wait_for("turn")
