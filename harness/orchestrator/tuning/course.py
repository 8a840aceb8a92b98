"""Where candidates are measured: in the search's own journal, or in that of the results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from harness.matrix.matrix import Matrix
from harness.orchestrator.context import RunContext
from harness.orchestrator.measuring.interleaving import Entrant
from harness.orchestrator.plan import plan_columns
from harness.orchestrator.preparing.describe import Described
from harness.orchestrator.tuning.space import Candidate
from harness.results.cells import Results
from harness.results.records import Failure, Record, Stopped
from harness.results.summary import unranked


@dataclass
class Course:
    """One model's part of a journal."""

    matrix: Matrix
    model: Described
    machine: str
    context: RunContext
    guides: bool = False  # its scores only guide the search, and prove nothing
    _entrants: dict[Candidate, Entrant] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A resumed search tries again what the machine, or the time then left, put a stop to.
        self._stale = {
            id(record)
            for record in self.context.recorder.records
            if isinstance(record, Stopped) and not record.failure.is_final
        }

    def results(self) -> Results:
        def is_ours(record: Record) -> bool:
            own = getattr(record, "model", self.model.label) == self.model.label
            return own and id(record) not in self._stale

        return unranked(filter(is_ours, self.context.recorder.records), self.guides)

    def entrants(
        self, candidates: Iterable[Candidate], scored: Callable[[Candidate], bool]
    ) -> dict[Candidate, Entrant]:
        """Those whose files can be made. The others' failures are recorded."""
        wanted = list(dict.fromkeys(candidates))
        known = {c for c, made in self._entrants.items() if made.work.scoring or not scored(c)}
        new = [each for each in wanted if each not in known]
        for size in dict.fromkeys(each.batch_size for each in new):
            self._prepare([each for each in new if each.batch_size == size], size, scored)
        return {each: self._entrants[each] for each in wanted if each in self._entrants}

    def give_up(self, candidates: Iterable[Candidate], failure: Failure) -> None:
        place = {"machine": self.machine, "model": self.model.label, "failure": failure}
        self.context.recorder.add(
            *(Stopped(**place, batch_size=c.batch_size, target=c.target.label) for c in candidates)
        )

    def _prepare(
        self, candidates: list[Candidate], size: int | None, scored: Callable[[Candidate], bool]
    ) -> None:
        model, by_label = self.model, {each.target.label: each for each in candidates}
        if model.data and not any(map(scored, candidates)):  # so that the reference is not, either
            model = replace(model, data=replace(model.data, scored=False))
        matrix = replace(
            self.matrix,
            models=[model.spec.model_copy(update={"batch_sizes": size and [size]})],
            targets=[each.target for each in candidates],
            exclude=[],
            only=[],
        )
        probed = [each.probed for each in candidates]
        [column] = plan_columns(matrix, {model.label: model}, probed, profiled=False)
        self.context.lay_out([column], self.machine)
        if not (prepared := self.context.prepare(column, self.machine)):
            return
        work = prepared[0]
        for cell in work.cells:
            each = by_label[cell.target.label]
            own = work if scored(each) else work.model_copy(update={"scoring": None})
            self._entrants[each] = Entrant(own, cell)
