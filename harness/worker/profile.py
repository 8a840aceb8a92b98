"""Implement the `profile` task, which runs a model under its runtime's profiler."""

import json
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple, cast

from harness.protocol.backend import Backend
from harness.protocol.channel import Channel
from harness.protocol.job import Job
from harness.protocol.tensors import Inputs
from harness.worker.main import load_backend
from harness.worker.tensors import read_group

NodeData = dict[str, Any]
SpanData = tuple[str, str, int, int]  # name, category, and start and duration in nanoseconds

_TRACED_RUNS = 3


class Steps(NamedTuple):
    """Holds the steps of one run by the harness's clock, in nanoseconds."""

    set_inputs: int
    execute: int
    get_outputs: int
    release_outputs: int


@dataclass
class OperatorTimes:
    """Sums operator times over the counted runs, so its size does not grow with their number."""

    runs: int = 0
    nodes: dict[Hashable, NodeData] = field(default_factory=dict)
    outside_ns: Counter[str] = field(default_factory=Counter)  # the profiler's own findings
    timelines: deque[list[SpanData]] = field(default_factory=lambda: deque(maxlen=_TRACED_RUNS))
    notes: list[str] = field(default_factory=list)
    untimed: list[str] = field(default_factory=list)  # nodes that ran, with no time of their own

    def add(self, key: Hashable, duration_ns: float, calls: int = 1) -> None:
        node = self.nodes[key]
        node["calls"] = node.get("calls", 0) + calls
        node["total_ns"] = node.get("total_ns", 0) + duration_ns

    def as_data(self, steps: list[Steps]) -> dict[str, Any]:
        recorded = steps[: self.runs]  # a profiler that gives up misses the last runs
        outside = self.outside_ns.copy()
        outside["setup"] += sum(run.set_inputs for run in recorded)
        outside["fetch_outputs"] += sum(run.get_outputs for run in recorded)
        outside["release_outputs"] += sum(run.release_outputs for run in recorded)
        fields = ("name", "category", "start_ns", "duration_ns")
        return {
            "runs": self.runs,
            "run_ns": sum(map(sum, recorded)),
            "outside_ns": outside,
            "nodes": list(self.nodes.values()),
            "spans": [
                dict(zip(fields, span, strict=True)) for run in self.timelines for span in run
            ],
            "notes": self.notes,
            "untimed": self.untimed,
        }


class Profiler(Backend):
    """Extends a backend to run under its runtime's profiler."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._counts: list[bool] = []  # for each run so far

    def warm(self, run: Callable[[], Steps], count: int) -> None:
        """Make runs that do not count."""
        self._counts += [False] * count
        for _ in range(count):
            run()

    def watch(self, run: Callable[[], Steps], count: int) -> list[Steps]:
        """Make runs that count."""
        self._counts += [True] * count
        return [run() for _ in range(count)]

    @abstractmethod
    def finish(self, runs: int) -> OperatorTimes:
        """Return the operators' times over the `runs` runs that count."""


def perform(job: Job, channel: Channel) -> None:
    profiler = cast(Profiler, load_backend(job)(job))
    with profiler.explaining(), profiler.thread_context():
        for phase, step in (("load", profiler.load), ("prepare", profiler.prepare)):
            channel.announce(phase)
            step()
        inputs = read_group(job.groups[0])
        profiler.set_inputs(inputs)
        run = partial(_run, profiler, inputs)
        channel.announce("first_run")
        profiler.warm(run, 1)
        channel.send("ready")

        channel.announce("profile")
        steps = []
        for command, *numbers in channel.commands():
            if command == "finish":
                break
            warmups, runs = map(int, numbers)
            profiler.warm(run, warmups)
            steps += profiler.watch(run, runs)
            channel.send("turn")
        else:
            return  # the orchestrator is gone

        channel.announce("finish")
        recording = profiler.finish(len(steps)).as_data(steps)
        (job.folder / "recording.json").write_text(json.dumps(recording), encoding="ascii")
        channel.send("result")


def _run(profiler: Profiler, inputs: Inputs) -> Steps:
    full, clock = not profiler.job.inference_only, perf_counter_ns
    profiler.reset_state()
    start = filled = clock()
    if full:
        profiler.set_inputs(inputs)
        filled = clock()
    profiler.execute()
    executed = fetched = clock()
    if full:
        outputs = profiler.get_outputs()
        fetched = clock()
        del outputs
    profiler.release_outputs()
    return Steps(filled - start, executed - filled, fetched - executed, clock() - fetched)
