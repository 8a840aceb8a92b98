"""Measure on this machine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from harness.build.workers import needs_no_build
from harness.engine.interim import Interim
from harness.engine.probe import Probed, Survey, probe, probing
from harness.engine.race import AfterRound, Race, Racer
from harness.engine.rounds import Emit
from harness.engine.session import Executor, Session
from harness.errors import BadInputError
from harness.matrix.targets import Target
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.progress import Progress


class LocalExecutor:
    fixed_machines = True

    def __init__(
        self, progress: Progress, name: str | None = None, hourly_cost: float | None = None
    ) -> None:
        self.cache, self.progress = Cache(progress), progress
        self._name, self._hourly_cost = name, hourly_cost
        self._racer, self._probes = Racer(), ExitStack()
        self._begun: tuple[list[Target], Callable[[], list[Probed]]] | None = None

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
        return [Survey(describe_machine(self._name, self._hourly_cost), probed)]

    def building(self) -> AbstractContextManager[object]:
        return nullcontext()

    def race(self, race: Race, emit: Emit, after_round: AfterRound | None) -> None:
        self._racer.run(race, self.cache, self.progress, emit, after_round)

    def on_each_kind(self, surveys: list[Survey], work: Callable[[Survey], None]) -> None:
        work(*surveys)

    def measure_all(self, session: Session) -> None:
        session.lay_out(columns := session.columns(*session.surveys))
        columns = [column for column in columns if column.runnable]
        interim = Interim(session.recorder, self.progress, len(columns))
        for column in columns:
            interim.begin_column()
            if prepared := session.prepare(column):
                interim.begin_rounds()
                session.race(session.race_of(prepared), interim.after_round)


def executor_for(
    progress: Progress,
    scheduler: str | None = None,
    name: str | None = None,
    hourly_cost: float | None = None,
) -> Executor:
    """Return this machine's executor or, given a scheduler's address, its fleet's."""
    if scheduler is None:
        return LocalExecutor(progress, name, hourly_cost)
    if name:
        raise BadInputError("--machine-name: in a fleet, set HARNESS_MACHINE_NAME on each worker")
    if hourly_cost:
        raise BadInputError("--hourly-cost: in a fleet, set HARNESS_HOURLY_COST on each worker")
    try:
        from harness.executors.fleet.executor import FleetExecutor
    except ModuleNotFoundError as error:
        remedy = "install it with: pip install 'inference-harness[fleet]'"
        raise BadInputError(f"--scheduler needs {error.name}; {remedy}") from None
    return FleetExecutor(scheduler, progress)
