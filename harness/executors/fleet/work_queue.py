"""Which machine measures which column. The journal alone says what is done."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeGuard

from harness.digests import digest
from harness.engine.plan import PlannedColumn, Survey
from harness.engine.session import RunContext
from harness.results.records import Failure, Machine, MachineRecord, Planned, Record, Stopped, Trial
from harness.stats.stopping import FEWEST_ROUNDS, MIN_ROUNDS

PHASE = "fleet"  # of the failures that a lost machine causes


def kind_of(survey: Survey) -> str:
    """Equal for identical machines: the same hardware, system, runtimes and devices."""
    found = [
        (
            each.target.label,
            each.info,
            each.device_precisions,
            each.thread_limit,
            bool(each.failure),
        )
        for each in survey.probed
    ]
    return digest([survey.machine.kind, found])


@dataclass
class WorkQueue:
    """The columns that one kind of machine has yet to measure."""

    context: RunContext
    twins: list[str]  # their ids, with those that a resumed run no longer has
    begun: dict[str, deque[PlannedColumn]]  # by the machine that has to finish them
    free: deque[PlannedColumn]

    @classmethod
    def of(
        cls, kind: list[Machine], fleet: set[str], columns: list[PlannedColumn], context: RunContext
    ) -> "WorkQueue":
        records, present = list(context.recorder.records), [machine.id for machine in kind]
        absent = [
            machine.id
            for machine in (each.machine for each in records if isinstance(each, MachineRecord))
            if machine.id not in fleet and machine.kind == kind[0].kind
        ]
        work_queue = cls(
            context, present + absent, {machine: deque() for machine in present}, deque()
        )
        holders = {
            (record.model, record.batch_size): record.machine
            for record in records
            if isinstance(record, Trial) and record.machine in work_queue.twins
        }
        # The whole grid goes on record now, so that an interruption leaves no silent gap.
        # Where a twin then measures a column, reading the journal drops the unreached copy.
        known = {(r.model, r.batch_size) for r in records if _planned_on(r, work_queue.twins)}
        new = [column for column in columns if (column.model, column.batch_size) not in known]
        context.recorder.add(*(cell for column in new for cell in column.planned(present[0])))
        context.lay_out([column for column in new if not column.runnable], present[0])
        for column in (column for column in columns if column.runnable):
            holder = holders.get((column.model, column.batch_size))
            if holder in present:
                work_queue.begun[holder].append(column)
            elif holder is None or work_queue.unfinished(column, holder):
                work_queue.free.append(column)
        return work_queue

    def take(self, machine: str) -> PlannedColumn | None:
        """The next column for this machine. It is safe to call from several threads."""
        for columns in (self.begun[machine], self.free):
            try:
                return columns.popleft()
            except IndexError:
                continue
        return None

    def assign(self, column: PlannedColumn, machine: str) -> None:
        """Compared cells stay on one machine, so what a twin left half done is given up."""
        self.context.lay_out([column], machine)
        moved = Failure(status="skipped", phase=PHASE, reason="an identical machine took over")
        place = column.model, column.batch_size
        touched = {
            record.machine
            for record in list(self.context.recorder.records)
            if isinstance(record, Trial | Stopped) and record.key[1:3] == place
        }
        for twin in touched.intersection(self.twins) - {machine}:
            self._stop(column, twin, moved)

    def mark_undone(self, columns: Iterable[PlannedColumn], machine: str, reason: str) -> None:
        remedy = "bring a worker back, and run again with --resume"
        failure = Failure(status="failed", phase=PHASE, reason=reason, remedy=remedy)
        for column in columns:
            self.assign(column, machine)
            self._stop(column, machine, failure)

    def unfinished(self, column: PlannedColumn, machine: str) -> list[str]:
        """The targets that still lack some of their planned trials on this machine."""
        place, trials = (machine, column.model, column.batch_size), self.context.settings.trials
        own = [
            record
            for record in list(self.context.recorder.records)
            if isinstance(record, Trial | Stopped) and record.key[:3] == place
        ]
        made = Counter(record.target for record in own if isinstance(record, Trial))
        ended = {record.target for record in own if _is_final(record)}
        of_auto = FEWEST_ROUNDS if max(made.values(), default=0) >= MIN_ROUNDS else MIN_ROUNDS
        planned = of_auto if trials == "auto" else trials
        labels = (each.target.label for each in column.runnable)
        return [label for label in labels if made[label] < planned and label not in ended]

    def _stop(self, column: PlannedColumn, machine: str, failure: Failure) -> None:
        labels = self.unfinished(column, machine)
        self.context.recorder.add(*(column.stopped(machine, label, failure) for label in labels))


def _is_final(record: Record) -> TypeGuard[Stopped]:
    return isinstance(record, Stopped) and record.failure.is_final


def _planned_on(record: Record, machines: list[str]) -> TypeGuard[Planned]:
    return isinstance(record, Planned) and record.machine in machines
