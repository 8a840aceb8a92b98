"""A fleet as an executor: each kind of machine measures the whole matrix, and twins share it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from harness.engine.plan import PlannedColumn, Survey
from harness.engine.session import RunContext
from harness.errors import BadInputError
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.results.records import Failure
from harness.system.lock import machine_reserved
from harness.system.progress import Progress
from harness.system.stamps import check_unchanged

try:
    from harness.executors.fleet import agent as fleet_agent
    from harness.executors.fleet.cluster import Member, RemoteError, connected
    from harness.executors.fleet.files import FileSender
    from harness.executors.fleet.work_queue import WorkQueue, kind_of
except ModuleNotFoundError as error:
    raise BadInputError(
        f"--scheduler needs {error.name}; install it with: pip install 'inference-harness[fleet]'"
    ) from None

Answer = TypeVar("Answer")


class FleetExecutor:
    def __init__(self, address: str, progress: Progress) -> None:
        self._address, self._progress = address, progress
        self._files = FileSender()
        self._describing = ExitStack()
        self._preparing = threading.Lock()

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._progress.stage("reaching the fleet")
        with connected(self._address, self._progress) as self._cluster, self._describing:
            self._members = {member.machine.id: member for member in self._cluster.members()}
            # This machine may be one of the fleet, so it is held only while we work on it.
            self._describing.enter_context(machine_reserved(self._progress))
            yield

    def expect(self, targets: list[Target]) -> None:
        """A worker may share this machine, which is held while the models are read."""

    def survey(self, targets: list[Target]) -> list[Survey]:
        def ask(member: Member) -> Survey:
            try:
                return Survey(member.machine, member.call(partial(fleet_agent.survey, targets)))
            except RemoteError as error:
                raise BadInputError(f"{member.machine.name} {error} while probing") from None

        self._describing.close()
        return self._together([partial(ask, member) for member in self._members.values()])

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: RunContext) -> None:
        kinds: dict[str, list[tuple[Survey, list[PlannedColumn]]]] = {}
        for survey, columns in grids:
            kinds.setdefault(kind_of(survey), []).append((survey, columns))
        work_queues = [
            WorkQueue.of(
                [survey.machine for survey, _ in twins], set(self._members), twins[0][1], context
            )
            for twins in kinds.values()
        ]
        self._export(work_queues, context)
        self._together(
            [
                partial(self._work_through, work_queue, self._members[machine])
                for work_queue in work_queues
                for machine in work_queue.begun
            ]
        )
        for work_queue in work_queues:
            work_queue.mark_undone(
                work_queue.free, work_queue.twins[0], "no machine of this kind was left"
            )

    def _export(self, work_queues: list[WorkQueue], context: RunContext) -> None:
        """Fill the cache first: a later export could disturb a measurement on this machine."""
        queues = [
            queue
            for work_queue in work_queues
            for queue in (work_queue.free, *work_queue.begun.values())
        ]
        with machine_reserved(self._progress):
            for column in (column for queue in queues for column in queue):
                context.export(column, column.runnable)

    def _work_through(self, work_queue: WorkQueue, member: Member) -> None:
        machine, reason = member.machine, ""
        while member.workers and (column := work_queue.take(machine.id)):
            work_queue.assign(column, machine.id)
            try:
                self._measure(column, member, work_queue.context)
            except RemoteError as error:
                reason = f"the machine {error}"
                self._progress.notice(f"{machine.name} {error}; --resume finishes what it left")
                work_queue.mark_undone([column], machine.id, reason)
        work_queue.mark_undone(work_queue.begun[machine.id], machine.id, reason)

    def _measure(self, column: PlannedColumn, member: Member, context: RunContext) -> None:
        with self._preparing:
            left = context.prepare(column, member.machine.id)
        if left and column.described:
            work, earlier = left
            try:
                try:
                    there = self._files.delivered(work, column.described, member)
                finally:  # a change also explains a failure
                    check_unchanged(work.sources)
            except CellError as error:
                machine, labels = member.machine.id, [cell.target.label for cell in work.cells]
                context.recorder.add(
                    *(column.stopped(machine, t, Failure.of(error)) for t in labels)
                )
                return
            step = partial(fleet_agent.measure, there, member.machine.id, earlier)
            member.call(step, context.recorder.add_with_logs)

    def _together(self, jobs: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """A thread waits for each machine. An error in one, or Ctrl-C, stops them all."""
        with ThreadPoolExecutor(len(jobs)) as pool:
            try:
                futures = [pool.submit(job) for job in jobs]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._cluster.stopping.set()
                raise
        return [future.result() for future in futures]
