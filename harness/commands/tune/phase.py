"""Prepare and record the candidates of one model's screening, or of its confirmation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from harness.build.cells import PreparedColumn
from harness.build.models import Described
from harness.commands.tune.space import Candidate
from harness.engine.plan import PlannedColumn, plan_cell
from harness.engine.session import Session
from harness.results.cells import Results
from harness.results.records import (
    CellKey,
    CellRecord,
    Failure,
    Record,
    Stopped,
    WorkloadRecord,
)
from harness.results.summary import unranked


@dataclass
class TuningPhase:
    """Runs one model's screening or confirmation on one machine, with a separate journal."""

    session: Session
    model: Described
    machine: str
    guides: bool = False  # its scores only guide the search, and prove nothing
    _columns: dict[Candidate, PreparedColumn] = field(default_factory=dict)  # of one cell each

    def __post_init__(self) -> None:
        # A resumed search retries the cells that the machine or the time limit stopped.
        self._forgotten = {at for at, stop in self._stops() if not stop.failure.is_final}
        self._retried: set[CellKey] = set()

    def results(self) -> Results:
        def belongs(record: Record) -> bool:
            return not isinstance(record, CellRecord | WorkloadRecord) or self._is_ours(record)

        records = enumerate(self.session.recorder.records[:])
        kept = (record for at, record in records if at not in self._forgotten)
        return unranked(filter(belongs, kept), self.guides)

    def forget_killed(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return those that were ended from outside for the first time, to be tried again."""
        killed = {
            stop.key: at
            for at, stop in self._interruptions()
            if stop.failure.status == "crashed" and stop.key not in self._retried
        }
        self._forgotten |= set(killed.values())
        self._retried |= killed.keys()
        return [candidate for candidate in candidates if self._key(candidate) in killed]

    @property
    def has_unjudged(self) -> bool:
        """Say whether a candidate was stopped for a reason that tells nothing of its speed."""
        return bool(self._interruptions())

    def _interruptions(self) -> list[tuple[int, Stopped]]:
        stops = self._stops()
        return [(at, s) for at, s in stops if s.failure.external and at not in self._forgotten]

    def _stops(self) -> list[tuple[int, Stopped]]:
        records = enumerate(self.session.recorder.records[:])
        return [(at, r) for at, r in records if isinstance(r, Stopped) and self._is_ours(r)]

    def _is_ours(self, record: CellRecord | WorkloadRecord) -> bool:
        return (record.machine, record.model) == (self.machine, self.model.label)

    def prepare(
        self, candidates: Iterable[Candidate], scored: Callable[[Candidate], bool]
    ) -> dict[Candidate, PreparedColumn]:
        """Return those whose files can be made. The others' failures are recorded."""
        wanted = list(dict.fromkeys(candidates))
        ready = {c for c, column in self._columns.items() if column.scoring or not scored(c)}
        new = [candidate for candidate in wanted if candidate not in ready]
        for size in dict.fromkeys(candidate.batch_size for candidate in new):
            self._prepare_column([c for c in new if c.batch_size == size], scored)
        return {c: self._columns[c] for c in wanted if c in self._columns}

    def give_up(self, candidates: Iterable[Candidate], failure: Failure) -> None:
        self.session.recorder.add(*(Stopped.of(self._key(c), failure) for c in candidates))

    def _key(self, candidate: Candidate) -> CellKey:
        return CellKey(self.machine, self.model.label, *candidate.key)

    def _prepare_column(
        self, candidates: list[Candidate], scored: Callable[[Candidate], bool]
    ) -> None:
        model, session, by_key = self.model, self.session, {self._key(c): c for c in candidates}
        if model.data and not any(map(scored, candidates)):  # then skip scoring the reference
            model = replace(model, data=replace(model.data, scored=False))
        cells = [
            plan_cell(key, candidate.probed, model.spec, model, session.settings)
            for key, candidate in by_key.items()
        ]
        session.lay_out([planned := PlannedColumn(model, cells)])
        if column := session.prepare(planned):
            for cell in column.cells:
                scoring = column.scoring if scored(by_key[cell.key]) else None
                self._columns[by_key[cell.key]] = column.replace(
                    cells=[cell], scoring=scoring, screening=self.guides
                )
