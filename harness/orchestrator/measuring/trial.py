"""One trial: a worker process, from its start to the record of what it measured."""

import math
import time
import uuid
from typing import Any

import numpy as np

from harness.orchestrator.measuring.check import check_outputs
from harness.orchestrator.measuring.readback import accepted, tolerance_of
from harness.orchestrator.preparing.reference import tensors_in
from harness.orchestrator.work import CellWork, ColumnWork, job_for
from harness.results.records import Actual, Check, Trial
from harness.system.hardware import gpus
from harness.system.processes.process import Launcher, Process

# After a pause, caches are cold and threads asleep, which costs the next run up to about 4 ms.
SETTLE_NS = 20_000_000
_KEPT_RUNS_SETTLE_BELOW_NS = 250_000_000
_ACCELERATOR_SETTLE_NS = 500_000_000  # their clocks drop when idle
_MOST_LATENCIES = 20_000
_PHASES = ("import", "load", "prepare", "first_run")
_MEMORY_MARKS = ("baseline", "load", "prepare", "execute", "peak")


class RunningTrial:
    def __init__(self, launcher: Launcher, cell: CellWork, work: ColumnWork) -> None:
        self.cell, self._work = cell, work
        serving = work.settings.duration if cell.target.concurrency else 0
        job = job_for(cell, work.groups, work.settings)
        self.process = Process(launcher, job, work.settings.timeout + serving)
        self._rss_trace: list[int] = []
        self.cycle_ns = 0
        self._runs_left = work.settings.runs - 1
        self._cold_start_ms: float | None = None

    def first_run(self) -> None:
        self.cycle_ns = self.process.wait_for("ready")["cycle_ns"]
        self._cold_start_ms = (time.perf_counter() - self.process.spawned) * 1e3

    def take_turn(self, runs: int) -> None:
        self._runs_left -= runs
        kept = self._runs_left < self._work.settings.average_last
        below = _KEPT_RUNS_SETTLE_BELOW_NS if kept else SETTLE_NS  # the others: where it is cheap
        settle_ns = SETTLE_NS if self.cycle_ns < below else 0
        if not self.cell.target.on_cpu and not self._rss_trace:
            settle_ns = _ACCELERATOR_SETTLE_NS
        self._command(f"run {runs} {settle_ns}")

    def serve(self) -> None:
        self._command(f"serve {round(self._work.settings.duration * 1e9)} {_ACCELERATOR_SETTLE_NS}")

    def _command(self, command: str) -> None:
        self.process.send(command)
        self.process.resume()
        turn = self.process.wait_for("turn")
        self.cycle_ns = turn["cycle_ns"]
        self._rss_trace.append(turn["rss"])

    def finish(self, **shared: Any) -> tuple[Trial, str]:
        """The record, which `shared` completes, and the worker's log."""
        process, target = self.process, self.cell.target
        held = None if target.on_cpu else gpus.memory_of(process.pid)
        process.send("finish")
        process.resume()
        result = process.wait_for("result")
        log = process.end()
        actual = accepted(self.cell, Actual.model_validate(result["actual"]))
        combined = result.get("combined") or []
        phases = {name: result["phases_ns"].get(name) for name in _PHASES}
        trial = Trial(
            model=self._work.model,
            batch_size=self._work.batch_size,
            target=target.label,
            id=uuid.uuid4().hex[:16],
            pid=process.pid,
            samples_ns=self._samples("samples.bin"),
            execute_ns=self._samples("execute.bin") or None,
            requests_per_s=result.get("requests_per_s"),
            phases_ms={
                name: None if ns is None or name in combined else ns / 1e6
                for name, ns in phases.items()
            },
            combined=combined,
            cold_start_ms=self._cold_start_ms,
            rss_bytes={name: result["rss_bytes"].get(name) or None for name in _MEMORY_MARKS},
            rss_trace=self._rss_trace,
            # NVML sees the context too, and sees every runtime alike.
            device_memory_bytes=held or result.get("device_memory_bytes"),
            actual=actual,
            check=self._check(result["outputs"], actual),
            notes=self.cell.artifact.notes,
            seconds=round(process.worked, 3),
            **shared,
        )
        return trial, log

    def _samples(self, name: str) -> list[int]:
        file = self.process.folder / name
        if not file.exists():
            return []
        cycles = np.fromfile(file, "<i8").reshape(-1, len(self._work.groups))
        if self.cell.target.concurrency:
            cycles = cycles[:: math.ceil(cycles.size / _MOST_LATENCIES)]
        samples: list[int] = cycles.ravel().tolist()
        return samples

    def _check(self, outputs: list[list[dict[str, object]]], actual: Actual) -> Check:
        references = [group.reference for group in self._work.groups if group.reference is not None]
        if not references:
            return Check(unchecked=self._work.unchecked or "there is no reference")
        found = [tensors_in(self.process.folder, group) for group in outputs]
        if top_k := self._work.top_k:
            found = top_k.by_value(found, self._work.groups, self.process.folder)
            references = top_k.by_value(references, self._work.groups, self.process.folder)
        return check_outputs(found, references, *tolerance_of(self.cell, actual))
