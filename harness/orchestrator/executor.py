"""Where columns are measured: this machine, or a fleet that offers the same two steps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from harness.matrix.targets import Target
from harness.orchestrator.context import RunContext
from harness.orchestrator.measuring.column import measure_column
from harness.orchestrator.plan import PlannedColumn, Survey
from harness.orchestrator.probe import probe
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.progress import Progress


class Executor(Protocol):
    """What probes and measures."""

    def opened(self) -> AbstractContextManager[None]:
        """Held for the whole run."""

    def survey(self, targets: list[Target]) -> list[Survey]:
        """Probe the targets on every machine."""

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: RunContext) -> None:
        """Measure what each machine's columns still lack."""


@dataclass(frozen=True)
class LocalExecutor:
    """This machine."""

    cache: Cache
    progress: Progress
    name: str | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with machine_reserved(self.progress):  # our exports would disturb another's timing too
            yield

    def survey(self, targets: list[Target]) -> list[Survey]:
        return [Survey(describe_machine(self.name), probe(targets, self.cache, self.progress))]

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: RunContext) -> None:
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
