"""Where columns are measured: this machine, or a fleet that offers the same two steps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.measuring.column import measure_column
from harness.orchestrator.plan import Column, Survey
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.prepare import prepare_column
from harness.orchestrator.probe import probe
from harness.orchestrator.recording.recorder import Recorder
from harness.orchestrator.work import ColumnWork
from harness.results.records import Record, Stopped, Trial, Workload
from harness.system.cache import Cache
from harness.system.hardware.conditions import machine_reserved
from harness.system.hardware.machine import describe_machine
from harness.system.progress import Progress


@dataclass(frozen=True)
class RunContext:
    """The orchestrator's side of measuring a column: exports go out, and records come in."""

    exporter: Exporter
    recorder: Recorder
    settings: Settings

    def lay_out(self, columns: list[Column], machine: str) -> None:
        """Put these columns in a machine's grid, with the cells that are known not to run."""
        known = {(type(r), r.key) for r in self.recorder.records if hasattr(r, "key")}
        outcomes: list[tuple[Record, str]] = []
        for column in columns:
            outcomes += [(planned, "") for planned in column.planned(machine)]
            outcomes += [
                (column.stopped(machine, cell.target.label, cell.failure), cell.log)
                for cell in column.cells
                if cell.failure
            ]
        self.recorder.add_with_logs(
            each for each in outcomes if (type(each[0]), getattr(each[0], "key", None)) not in known
        )

    def prepare(self, column: Column, machine: str) -> tuple[ColumnWork, list[Trial]] | None:
        """The work that is left in a column, and the trials that it has already."""
        place = (machine, column.model, column.batch_size)
        earlier = [
            record
            for record in self.recorder.records
            if isinstance(record, Trial | Stopped) and record.key[:3] == place
        ]
        # A cell that stopped only because its machine left the fleet is tried again.
        ended = {r.target for r in earlier if isinstance(r, Stopped) and r.failure.phase != "fleet"}
        targets = [target for target in column.runnable if target.label not in ended]
        if not targets or not column.described:
            return None
        prepared = prepare_column(
            self.exporter, self.settings, column.described, column.batch_size, targets
        )
        self.recorder.add_with_logs(
            (column.stopped(machine, label, error.failure), error.log)
            for label, error in prepared.stopped.items()
        )
        if not prepared.workload:
            return None
        workload: Workload = prepared.workload.model_copy(update={"machine": machine})
        if workload not in self.recorder.records:
            self.recorder.add(workload)
        return prepared.work, [record for record in earlier if isinstance(record, Trial)]


class Executor(Protocol):
    def opened(self) -> AbstractContextManager[None]:
        """Held for the whole run."""

    def survey(self, targets: list[Target]) -> list[Survey]: ...

    def measure(self, grids: list[tuple[Survey, list[Column]]], context: RunContext) -> None: ...


@dataclass(frozen=True)
class LocalExecutor:
    cache: Cache
    progress: Progress
    name: str | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with machine_reserved(self.progress):  # our exports would disturb another's timing too
            yield

    def survey(self, targets: list[Target]) -> list[Survey]:
        return [Survey(describe_machine(self.name), probe(targets, self.cache, self.progress))]

    def measure(self, grids: list[tuple[Survey, list[Column]]], context: RunContext) -> None:
        [(survey, columns)] = grids
        machine = survey.machine.id
        context.lay_out(columns, machine)
        columns = [column for column in columns if column.runnable]
        for number, column in enumerate(columns, 1):
            self.progress.position = f"[{number}/{len(columns)}] "
            if left := context.prepare(column, machine):
                work, earlier = left
                emit = context.recorder.add_with_logs
                measure_column(work, machine, earlier, self.cache, self.progress, emit)
