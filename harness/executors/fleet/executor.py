"""Measure on a fleet: each kind of machine does all the work, and identical ones share it."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import TypeVar

from harness.build.prepare import prepare_column
from harness.engine.probe import Survey
from harness.engine.race import AfterRound, Race
from harness.engine.rounds import Emit
from harness.engine.session import Session
from harness.errors import BadInputError
from harness.executors.fleet import agent
from harness.executors.fleet.cluster import Member, RemoteError, connected
from harness.executors.fleet.files import FileSender
from harness.executors.fleet.work_queue import WorkQueue, by_kind
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.results.records import Failure, Stopped
from harness.system.cache import Cache
from harness.system.lock import machine_reserved
from harness.system.processes import deadline
from harness.system.progress import Progress
from harness.system.stamps import check_unchanged

Answer = TypeVar("Answer")


class FleetExecutor:
    fixed_machines = False

    def __init__(self, address: str, progress: Progress) -> None:
        self.cache, self.progress, self._address = Cache(progress), progress, address
        self._id, self._files = uuid.uuid4().hex, FileSender()
        self._describing = ExitStack()
        self._building = threading.Lock()
        self._all_exported = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.progress.stage("reaching the fleet")
        with connected(self._address, self.progress) as self._cluster, self._describing:
            self._members = {member.machine.id: member for member in self._cluster.members()}
            # This machine may be one of the fleet, so it is held only while we work on it.
            self._describing.enter_context(machine_reserved(self.progress))
            yield

    def expect(self, targets: list[Target]) -> None:
        """Do nothing: a worker may share this machine, which is locked while models are read."""

    def survey(self, targets: list[Target]) -> list[Survey]:
        def ask(member: Member) -> Survey:
            try:
                return Survey(member.machine, member.call(partial(agent.survey, targets)))
            except RemoteError as error:
                raise BadInputError(f"{member.machine.name} {error} while probing") from None

        self._describing.close()
        return self._together([partial(ask, member) for member in self._members.values()])

    @contextmanager
    def building(self) -> Iterator[None]:
        reserved = nullcontext() if self._all_exported else machine_reserved(self.progress)
        with self._building, reserved:
            yield

    def race(self, race: Race, emit: Emit, after_round: AfterRound | None) -> None:
        member = self._members[race.columns[0].machine]
        try:
            try:
                there = [self._files.deliver(column, member) for column in race.columns]
            finally:  # a change also explains a failure
                for column in race.columns:
                    check_unchanged(column.sources)
        except CellError as error:
            cells = (cell for column in race.columns for cell in column.cells)
            emit([(Stopped.of(cell.key, Failure.of(error)), "") for cell in cells])
            return
        step = partial(agent.race, self._id, replace(race, columns=[]), there, deadline.left())
        if not member.call(step, emit):
            raise deadline.OutOfTimeError

    def on_each_kind(self, surveys: list[Survey], work: Callable[[Survey], None]) -> None:
        def attempt(survey: Survey) -> None:
            try:
                work(survey)
            except RemoteError as error:
                self.progress.notice(f"{survey.machine.name} {error}, so its work is unfinished")

        self._together([partial(attempt, twins[0]) for twins in by_kind(surveys)])

    def measure_all(self, session: Session) -> None:
        queues = [WorkQueue(session, twins) for twins in by_kind(session.surveys)]
        # The cache is filled first: a later export could disturb a measurement on this machine.
        for column in (column for queue in queues for column in queue.waiting()):
            assert column.described
            with self.building(), session.exporter.sharing():
                prepare_column(
                    session.exporter, session.settings, column.described, column.runnable
                )
        self._all_exported = True
        self._together(
            [
                partial(self._work_through, session, queue, self._members[machine])
                for queue in queues
                for machine in queue.begun
            ]
        )
        for queue in queues:
            queue.mark_undone(queue.free, queue.twins[0], "no machine of this kind was left")

    def _work_through(self, session: Session, queue: WorkQueue, member: Member) -> None:
        machine, reason = member.machine, ""
        while member.workers and (column := queue.take(machine.id)):
            try:
                if prepared := session.prepare(queue.assign(column, machine.id)):
                    session.race(session.race_of(prepared))
            except RemoteError as error:
                reason = f"the machine {error}"
                self.progress.notice(f"{machine.name} {error}; --resume finishes what it left")
                queue.mark_undone([column], machine.id, reason)
        queue.mark_undone(queue.begun[machine.id], machine.id, reason)

    def _together(self, jobs: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Run the jobs in a thread each. An error in one, or Ctrl-C, stops them all."""
        with ThreadPoolExecutor(len(jobs)) as pool:
            try:
                futures = [pool.submit(copy_context().run, job) for job in jobs]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._cluster.stopping.set()
                raise
        return [future.result() for future in futures]
