"""Check a trial's outputs: those that were timed and, once a cell, those of the user's rows."""

import copy
from dataclasses import dataclass, field

from harness.checking.check import OutputCheck, worst
from harness.orchestrator.measuring.generations import check_generation
from harness.orchestrator.scoring import run_scoring, tally
from harness.orchestrator.work import ColumnWork, Group, infer
from harness.results.records import Check, Scores
from harness.system.processes.process import Process
from harness.system.stopped import StoppedError
from harness.tasks import Tensor

_RANDOM = (
    "is random: two runs of the reference on the same inputs differ",
    "to have it checked, pass the noise in as an input",
)
_TRAINING = (
    "is random, since dropout is on as in training",
    "call eval() before the model is exported or saved",
)


@dataclass
class CellOutputs:
    """What one cell's trials share of their checks."""

    work: ColumnWork
    _pooled: list[OutputCheck | None] | None = None  # by group; None where it has no other rows
    _rows: set[int] = field(default_factory=set)
    _worst_batch: float | None = None
    _scored: bool = False
    _scores: Scores | None = None

    def scores(self, process: Process, host: str) -> Scores | None:
        """On the model's data, which only a cell's first trial runs."""
        if self.work.scoring and not self._scored:
            try:
                table = run_scoring(process, self.work.scoring, host)
                self._scores = tally(table, self.work.scoring)
            except StoppedError as error:
                if error.failure.status != "unsupported":  # a runtime that is tied to its inputs
                    raise
            self._scored = True
        return self._scores

    def check(
        self, process: Process, timed: list[list[Tensor]], limits: tuple[float, bool], rows: bool
    ) -> Check:
        """`limits` are as for `OutputCheck.verdict`. Without `rows`, only `timed` is checked."""
        work = self.work
        if work.unchecked:
            return Check(unchecked=work.unchecked)
        if work.generates:
            return check_generation(work.groups, timed, limits)
        if self._pooled is None:
            self._pooled = self._check_rows(process, limits) if rows else [None] * len(timed)
        check = worst(
            [
                self._check_group(*each, limits)
                for each in zip(work.groups, timed, self._pooled, strict=True)
            ]
        )
        checked = self._rows or {row for group in work.groups for row in group.rows}
        return check.model_copy(
            update={
                "rows": len(checked) or None if check.error is not None else None,
                "worst_batch_error": self._worst_batch if check.error is not None else None,
                "remedy": self._cause[1] if work.random and check.unchecked else None,
            }
        )

    @property
    def _cause(self) -> tuple[str, str]:
        return _TRAINING if self.work.training else _RANDOM

    def _new_check(self) -> OutputCheck:
        return OutputCheck(dict.fromkeys(self.work.random, self._cause[0]))

    def _check_rows(self, process: Process, limits: tuple[float, bool]) -> list[OutputCheck | None]:
        pooled = [self._new_check() if group.others else None for group in self.work.groups]
        errors, rows = [], set[int]()
        try:
            for group, check in zip(self.work.groups, pooled, strict=True):
                for batch in group.others:
                    assert check
                    compared = infer(process, batch.inputs), batch.reference, batch.rankings
                    check.add(*compared)
                    errors.append(self._new_check().add(*compared).verdict(*limits).error)
                    rows.update(batch.rows)
        except StoppedError as error:
            if error.failure.status != "unsupported":
                raise
            return [None] * len(pooled)  # the runtime is tied to its first inputs
        self._rows = rows
        self._worst_batch = max(filter(None, errors), default=0) if errors[1:] else None
        return pooled

    def _check_group(
        self,
        group: Group,
        timed: list[Tensor],
        rows: OutputCheck | None,
        limits: tuple[float, bool],
    ) -> Check:
        both = copy.deepcopy(rows) or self._new_check()
        both.add(timed, group.reference, group.rankings)
        if rows is None:
            return both.verdict(*limits)
        # The verdict is that of all rows, whichever were timed. Counting those twice at most
        # doubles the error, so more than that is a fault of the timed runs themselves.
        verdict, confirmed = rows.verdict(*limits), both.verdict(2 * limits[0], limits[1])
        return both.verdict(*limits) if confirmed.mismatch and not verdict.mismatch else verdict
