"""Run one trial, from the start of its worker process to the record of what it measured."""

import re
import time
import uuid
from typing import Any, Self

import numpy as np

from harness.build.cells import PreparedCell, PreparedColumn
from harness.build.workers import launchers_for, start_worker, tensors_in
from harness.engine.checks import CellChecks
from harness.protocol.failures import CellError, UnavailableError
from harness.protocol.load import Turn
from harness.quality.records import BITS, TOLERANCES
from harness.quality.verdict import large_drop_reason
from harness.results.records import Actual, Trial
from harness.system.cache import Cache
from harness.system.hardware import gpus
from harness.system.hardware.conditions import ThrottleMeter
from harness.system.processes.process import Event, Process
from harness.system.progress import Progress

_PHASES = ("import", "load", "prepare", "first_run")
_MEMORY_MARKS = ("baseline", "load", "prepare", "execute", "peak")
_OF_THE_LOAD = ("requests_per_s", "pacing", "calls")
_MOST_EXTRA_RUNS = 100
_NO_KERNEL = re.compile(r"float16|Half|Could not find an implementation", re.IGNORECASE)
_SHAPE_TROUBLE = re.compile(r"reshape|broadcast|dimension|shape", re.IGNORECASE)


class RunningTrial:
    """Controls the worker of one trial. Leaving the context ends the worker."""

    def __init__(
        self, cell: PreparedCell, checks: CellChecks, round: int, cache: Cache, progress: Progress
    ) -> None:
        self.cell, self.column = cell, checks.column
        self._checks, self._load = checks, cell.target.load
        self.processes: list[Process] = []
        method = self.column.method
        self.room = _MOST_EXTRA_RUNS if cell.target.interleaves and method.trials == "auto" else 0
        self._planned, self._extra = self._load.runs(method), 0
        self._timeout = method.timeout + self._load.seconds(method)
        self._turns = self._load.turns(method, self)
        self._rss_trace: list[int] = []
        self._throttling = ThrottleMeter()
        self._cold_start_ms: float | None = None
        # The load plans its turns by these.
        self.on_cpu, self.interleaved = cell.target.on_cpu, False
        self.warms_up = self.column.workload.warms_up
        self.turns_taken = self.cycle_ns = self.shortest_cycle_ns = 0
        self.cycles_ns: list[int] = []  # the last of each turn
        self._start(round, cache, progress)

    def _start(self, round: int, cache: Cache, progress: Progress) -> None:
        self.launcher = launchers_for(self.cell.target, cache, progress).trial
        self.job = self.column.job(self.cell, round)
        self.job["runs"] += self.room
        self.process = start_worker(self.launcher, self.job, self._timeout)
        self.processes.append(self.process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in self.processes:
            process.close()

    def first_run(self) -> None:
        """Wait until the worker has loaded the model and run it once, and leave it suspended."""
        self.cycle_ns = self.process.wait_for("ready")["cycle_ns"]
        self._cold_start_ms = (time.perf_counter() - self.process.spawned) * 1e3
        self.process.suspend()

    def take_turn(self) -> bool:
        """Take the load's next turn. False when there was none left."""
        if turn := next(self._turns, None):
            self.run(turn)
        return turn is not None

    def extend(self, turns: list[Turn]) -> None:
        """Take these too, now that the load has none left. They stay out of the figure."""
        self._turns, self._extra = iter(turns), sum(turn.amount for turn in turns)

    def run(self, turn: Turn) -> None:
        """Run one turn. An interleaved worker is then suspended, since idle threads spin."""
        with self._throttling.watching():
            self.process.send(f"run {turn.amount} {turn.warmup_ns}")
            self.process.resume()
            event = self.process.wait_for("turn")
        if self.interleaved:
            self.process.suspend()
        self.cycle_ns = event["cycle_ns"]
        self.cycles_ns.append(self.cycle_ns)
        self._rss_trace.append(event["rss"])
        self.turns_taken += 1

    def finish(self, **shared: Any) -> tuple[Trial, str]:
        """Return the trial's record, with the fields in `shared` added, and the worker's log."""
        process, target = self.process, self.cell.target
        held = None if target.on_cpu else gpus.memory_of(process.pid)
        process.send("finish")
        process.resume()
        result = process.wait_for("result")
        seconds = process.worked
        actual = accepted(self.cell, self.column, Actual.model_validate(result["actual"]))
        timed = [tensors_in(process.folder, group) for group in result["outputs"]]
        tolerance, in_fp32 = tolerance_of(self.cell, actual)
        scores = self._checks.score(process, target.host)
        # Quality judges a lower precision. A NaN or a wrong shape is still a mismatch.
        by_quality = not in_fp32 and self.cell.tolerance is None
        scored = self._checks.judged_by_quality(len(timed[0])) if by_quality else []
        limits = tolerance, in_fp32, scored
        check = self._checks.check(process, timed, limits, rows=not self.cell.inputs)
        if check.mismatch and scored and self.column.task and self.column.task.stated:
            # No answer depends on the other outputs, so only a NaN or a wrong shape still counts.
            lenient = tolerance, in_fp32, range(len(timed[0]))
            if not self._checks.check(process, timed, lenient, rows=False).mismatch:
                check = check.replace(mismatch=None, unread_mismatch=check.mismatch)
        if scores and by_quality and not check.mismatch:
            mismatch = large_drop_reason(scores, self.column.settings.max_drop)
            check = check.replace(mismatch=mismatch)
        sketches = self._checks.sketches(process, self.cell)
        log = process.end()
        combined = result.get("combined") or []
        phases = {name: result["phases_ns"].get(name) for name in _PHASES}
        trial = self._record(
            result,
            phases_ms={
                name: None if ns is None or name in combined else ns / 1e6
                for name, ns in phases.items()
            },
            combined=combined,
            rss_bytes={name: result["rss_bytes"].get(name) or None for name in _MEMORY_MARKS},
            # NVML sees the context too, and sees every runtime alike.
            device_memory_bytes=held or result.get("device_memory_bytes"),
            actual=actual,
            check=check,
            scores=scores,
            sketches=sketches,
            scores_against_old=self._checks.scores_against_old(),
            bits_per_weight=self._bits_per_weight(actual.precision),
            output_shapes=[tensor.shape for tensor in timed[0]],
            notes=[*self.cell.artifact.notes, *target.runtime_spec.notes(self._load.clients)],
            seconds=round(seconds, 3),
            **shared,
        )
        return trial, log

    def _record(self, result: Event, **fields: Any) -> Trial:
        """Make the trial's record from its samples, its load's facts and the other `fields`."""
        workload, (samples, extra) = self.column.workload, self._samples("samples")
        parts = {name: self._samples(name)[0] for name in workload.parts}
        shares = self.job["scenario"]["weights"] if self._load.mixes_shapes else None
        return Trial(
            **self.cell.key._asdict(),
            id=uuid.uuid4().hex[:16],
            pid=self.process.pid,
            samples_ns=samples,
            extra_ns=extra,
            **workload.trial_fields(parts, result, shares),
            **{name: result.get(name) for name in _OF_THE_LOAD},
            cold_start_ms=self._cold_start_ms,
            rss_trace=self._rss_trace,
            throttled=self._throttling.share,
            **fields,
        )

    def _bits_per_weight(self, ran_in: str | None) -> float | None:
        """Left to choose, a runtime may lower a file's weights as it loads them."""
        artifact = self.cell.artifact
        is_as_stored = self.cell.precision != "auto" or ran_in == artifact.precision
        return artifact.bits_per_weight if is_as_stored else None

    def _samples(self, name: str) -> tuple[list[int], list[int]]:
        """Return the samples of the regular runs, and those of the extra runs."""
        file = self.process.folder / f"{name}.bin"
        if not file.exists():
            return [], []
        width = 1 if self._load.mixes_shapes else len(self.column.groups)
        cycles = np.fromfile(file, "<i8").reshape(-1, width)
        extra = cycles[self._planned :][: self._extra]
        cycles = cycles[: self._planned] if self.room else cycles
        return cycles[self._load.stored(cycles.size)].ravel().tolist(), extra.ravel().tolist()


def accepted(cell: PreparedCell, column: PreparedColumn, reported: Actual) -> Actual:
    """Return what ran. Raise if it used another device or a lower precision than was asked for."""
    target, ran = cell.target, reported.precision
    if reported.device and reported.device not in (target.device, f"{target.device}:0"):
        raise UnavailableError(f"it would run on {reported.device}, not {target.device}")
    asked = cell.precision
    if target.precision != "auto" and ran and ran != asked and BITS[ran] <= BITS[asked]:
        reason = f"it would compute in {ran}, not {asked}"
        raise UnavailableError(reason, remedy=f"ask for `precision: {ran}` or auto")
    label = ran if column.model_precision == "fp32" else asked
    return reported.replace(precision=label, compute_precision=ran)


def tolerance_of(cell: PreparedCell, actual: Actual) -> tuple[float, bool]:
    """Return the largest acceptable error, and whether the cell computes in fp32."""
    precisions = [cell.precision] if cell.precision != "auto" else []
    if cell.target.precision == "auto":
        precisions.append(actual.compute_precision or "fp16")  # one that will not say may use fp16
    default = max(TOLERANCES.get(precision, TOLERANCES["fp32"]) for precision in precisions)
    return default if cell.tolerance is None else cell.tolerance, default == TOLERANCES["fp32"]


def explain_error(error: CellError, cell: PreparedCell, column: PreparedColumn) -> None:
    """Add what only the orchestrator knows about a worker's failure."""
    converted = (
        cell.precision in ("fp16", "bf16", "int8", "int4") and column.model_precision == "fp32"
    )
    if error.status == "unsupported" and converted and _NO_KERNEL.search(error.reason):
        error.status = "unavailable"
        error.reason = f"no {cell.precision} on this device: {error.reason}"
    elif error.status == "failed" and not error.remedy and _SHAPE_TROUBLE.search(error.reason):
        error.remedy = (
            "check `shape` and `dims`"
            if column.batch_size == 1 or cell.artifact.recipe
            else "the graph probably holds a fixed batch size or shape although its input is free; "
            "export it again from an example batch of 2 or more"
        )
    elif error.status == "out_of_memory" and not error.remedy:
        error.remedy = "use a smaller batch, or `exclude` this cell"
