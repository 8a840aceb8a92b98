"""Assign columns to machines. Only the journal says what is done."""

from collections import Counter, deque
from collections.abc import Iterable

from harness.digests import digest
from harness.engine.plan import PlannedColumn
from harness.engine.probe import Survey
from harness.engine.session import Session
from harness.results.records import CellKey, Failure, MachineRecord, Planned, Stopped, Trial
from harness.stats.stopping import is_unfinished

_PHASE = "fleet"  # of the failures that a lost machine causes


def by_kind(surveys: list[Survey]) -> list[list[Survey]]:
    """Group identical machines: those with the same hardware, system, runtimes and devices."""
    kinds: dict[str, list[Survey]] = {}
    for survey in surveys:
        targets = [
            (p.target.label, p.info, p.device_precisions, p.thread_limit, bool(p.failure))
            for p in survey.probed
        ]
        kinds.setdefault(digest([survey.machine.kind, targets]), []).append(survey)
    return list(kinds.values())


class WorkQueue:
    """Holds the columns that one kind of machine has yet to measure."""

    def __init__(self, session: Session, kind: list[Survey]) -> None:
        self._session, present = session, [survey.machine.id for survey in kind]
        fleet = {survey.machine.id for survey in session.surveys}
        known = [r.machine for r in session.recorder.records if isinstance(r, MachineRecord)]
        gone = [m.id for m in known if m.id not in fleet and m.kind == kind[0].machine.kind]
        self.twins = present + gone  # with those that a resumed run no longer has
        # A column that a machine has begun must be finished there.
        self.begun: dict[str, deque[PlannedColumn]] = {machine: deque() for machine in present}
        self.free: deque[PlannedColumn] = deque()

        records = [r for r in session.recorder.of_cells() if r.machine in self.twins]
        holders = {(r.model, r.batch_size): r.machine for r in records if isinstance(r, Trial)}
        planned = {(r.model, r.batch_size) for r in records if isinstance(r, Planned)}
        # The whole grid goes on record now, so that an interruption leaves no silent gap.
        # Where a twin then measures a column, reading the journal drops the unreached copy.
        columns = session.columns(kind[0])
        new = [column for column in columns if column.place not in planned]
        session.recorder.add(*(cell.record() for column in new for cell in column.cells))
        session.lay_out([column for column in new if not column.runnable])
        for column in (column for column in columns if column.runnable):
            holder = holders.get(column.place)
            if holder in present:
                self.begun[holder].append(column)
            elif holder is None or self._unfinished(column.on(holder)):
                self.free.append(column)

    def waiting(self) -> list[PlannedColumn]:
        return [column for columns in (self.free, *self.begun.values()) for column in columns]

    def take(self, machine: str) -> PlannedColumn | None:
        """Return this machine's next column. It is safe to call from several threads."""
        for columns in (self.begun[machine], self.free):
            try:
                return columns.popleft()
            except IndexError:
                continue
        return None

    def assign(self, column: PlannedColumn, machine: str) -> PlannedColumn:
        """Move a whole column to one machine, dropping an identical machine's partial results."""
        self._session.lay_out([assigned := column.on(machine)])
        moved = Failure(status="skipped", phase=_PHASE, reason="an identical machine took over")
        touched = {
            record.machine
            for record in self._session.recorder.of_cells()
            if not isinstance(record, Planned) and (record.model, record.batch_size) == column.place
        }
        for twin in touched.intersection(self.twins) - {machine}:
            self._stop(column.on(twin), moved)
        return assigned

    def mark_undone(self, columns: Iterable[PlannedColumn], machine: str, reason: str) -> None:
        remedy = "bring a worker back, and run again with --resume"
        failure = Failure(status="failed", phase=_PHASE, reason=reason, remedy=remedy)
        for column in columns:
            self._stop(self.assign(column, machine), failure)

    def _unfinished(self, column: PlannedColumn) -> list[CellKey]:
        """List the cells that still lack some of their planned trials."""
        keys, planned = [cell.key for cell in column.runnable], self._session.settings.trials
        records = [record for record in self._session.recorder.of_cells() if record.key in keys]
        trial_counts = Counter(record.key for record in records if isinstance(record, Trial))
        ended = {r.key for r in records if isinstance(r, Stopped) and r.failure.is_final}
        most = max(trial_counts.values(), default=0)
        return [
            key
            for key in keys
            if key not in ended and is_unfinished(trial_counts[key], most, planned)
        ]

    def _stop(self, column: PlannedColumn, failure: Failure) -> None:
        self._session.recorder.add(*(Stopped.of(key, failure) for key in self._unfinished(column)))
