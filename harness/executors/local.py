"""Where columns are measured: this machine, or a fleet that offers the same two steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from harness.build.launch import needs_no_build
from harness.engine.interim import Interim
from harness.engine.plan import PlannedColumn, Survey
from harness.engine.probe import Probed, probe, probing
from harness.engine.race import measure_column
from harness.matrix.targets import Target
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.progress import Progress


class Executor(Protocol):
    """What probes and measures."""

    def opened(self) -> AbstractContextManager[None]:
        """Held for the whole run."""

    def expect(self, targets: list[Target]) -> None:
        """These will probably be surveyed, once the models have been read."""

    def survey(self, targets: list[Target]) -> list[Survey]:
        """Probe the targets on every machine."""

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: Any) -> None:
        """Measure what each machine's columns still lack."""


@dataclass
class LocalExecutor:
    """This machine."""

    cache: Cache
    progress: Progress
    name: str | None = None
    hourly_cost: float | None = None
    _probes: ExitStack = field(default_factory=ExitStack)
    _begun: tuple[list[Target], Callable[[], list[Probed]]] | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        # Our exports would disturb another command's timing too.
        with machine_reserved(self.progress), self._probes:
            yield

    def expect(self, targets: list[Target]) -> None:
        # A download or a build waits until the models are known to be sound.
        if all(map(needs_no_build, targets)):
            begun = self._probes.enter_context(probing(targets, self.cache, self.progress))
            self._begun = targets, begun

    def survey(self, targets: list[Target]) -> list[Survey]:
        with self._probes:
            expected, answers = self._begun or (None, list)
            probed = answers() if expected == targets else probe(targets, self.cache, self.progress)
        return [Survey(describe_machine(self.name, self.hourly_cost), probed)]

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: Any) -> None:
        [(survey, columns)] = grids
        machine, emit = survey.machine.id, context.recorder.add_with_logs
        context.lay_out(columns, machine)
        columns = [column for column in columns if column.runnable]
        interim = Interim(context.recorder, self.progress, len(columns))
        after_round = (lambda share: None) if context.profiled else interim.after_round
        for column in columns:
            interim.begin_column()
            if left := context.prepare(column, machine):
                work, earlier = left
                interim.begin_rounds()
                measure_column(work, machine, earlier, self.cache, self.progress, emit, after_round)
