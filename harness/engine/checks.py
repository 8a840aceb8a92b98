"""Check a trial's outputs: those that were timed and, once a cell, those of the user's rows."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import scratch
from harness.build.answers import collect_answers
from harness.build.cells import Group, PreparedCell, PreparedColumn
from harness.build.examples import record_sketches
from harness.build.workers import infer
from harness.protocol.failures import CellError
from harness.quality.outputs import Limits, OutputCheck, worst
from harness.quality.records import Check, Scores
from harness.system.processes.process import Process
from harness.tensors import Answers, Tensor
from harness.worker.sketches import Sketch

_RANDOM = (
    "is random: two runs of the reference on the same inputs differ",
    "to have it checked, pass the noise in as an input",
)
_TRAINING = (
    "is random, since dropout is on as in training",
    "call eval() before the model is exported or saved",
)


@dataclass
class CellChecks:
    """Checks one cell's outputs, and keeps the results that its trials can reuse."""

    column: PreparedColumn
    keeps_answers: bool = False  # on the model's data, so that another cell can be held to them
    old: "CellChecks | None" = None  # in `compare`, those of the old model on the same target
    _pooled: list[OutputCheck | None] | None = None  # by group; None where it has no other rows
    _rows: set[int] = field(default_factory=set)
    _worst_batch: float | None = None
    _scored: bool = False
    _sketched: bool = False
    scores: Scores | None = None
    _folder: TemporaryDirectory[str] | None = None  # of its answers
    answers: Answers | None = None
    # Of a cell that is called over HTTP: the fields that its trials share, and its server's folder.
    of_server: dict[str, Any] = field(default_factory=dict)
    deployed: TemporaryDirectory[str] | None = None

    def score(self, process: Process, host: str) -> Scores | None:
        """Score the model's data, unless an earlier trial of the cell has."""
        if self._scored or not (scoring := self.column.scoring):
            return None
        self._folder = TemporaryDirectory(prefix=scratch.prefix("task"))
        try:
            self.answers = collect_answers(process, scoring, Path(self._folder.name), host)
            self.scores = scoring.scores(self.answers)
        except CellError as error:
            if error.status != "unsupported":  # a runtime that is tied to its inputs
                raise
        finally:
            if not self.keeps_answers:
                self._folder.cleanup()
        self._scored = True
        return self.scores

    def sketches(self, process: Process, cell: PreparedCell) -> dict[str, Sketch]:
        """Sketch the outputs that its deployment must repeat, unless an earlier trial has."""
        if self._sketched or self.column.screening or cell.inputs or cell.target.host != "python":
            return {}
        self._sketched = True
        return record_sketches(process, self.column)

    def scores_against_old(self) -> Scores | None:
        """Score its answers against the old model's, once both have answered the same samples."""
        old, new_scoring = self.old, self.column.scoring
        if not (old and old.answers and old.column.scoring and new_scoring and self.answers):
            return None
        self.old, old_scoring = None, old.column.scoring
        if (old_scoring.split.identity, old_scoring.metric) != (
            new_scoring.split.identity,
            new_scoring.metric,
        ):
            return None
        with suppress(CellError):  # the two give answers of different shapes
            return new_scoring.scores(self.answers, old.answers)
        return None

    def judged_by_quality(self, count: int) -> list[int]:
        """List the positions of the outputs, of `count` in all, that its scores speak for."""
        if not (self.answers and (scoring := self.column.scoring)):
            return []
        task = scoring.build_task()
        if scoring.user_metric:  # it may ignore any of several
            return [0] if count == 1 else []
        return (
            (task.outputs or [*range(count)]) if task.replaces_tolerance(scoring.labelled) else []
        )

    def check(
        self, process: Process, timed: list[list[Tensor]], limits: Limits, rows: bool
    ) -> Check:
        """Compare the `timed` outputs with the reference, and with `rows` further batches too."""
        column = self.column
        if column.unchecked:
            return Check(unchecked=column.unchecked)
        if own_check := column.workload.check(column.plan, column.groups, timed, limits):
            return own_check
        if self._pooled is None:
            self._pooled = self._check_rows(process, limits) if rows else [None] * len(timed)
        check = worst(
            [
                self._check_group(*parts, limits)
                for parts in zip(column.groups, timed, self._pooled, strict=True)
            ]
        )
        checked = self._rows or {row for group in column.groups for row in group.rows}
        return check.replace(
            rows=len(checked) or None if check.error is not None else None,
            worst_batch_error=self._worst_batch if check.error is not None else None,
            remedy=self._cause[1] if column.random and check.unchecked else None,
        )

    @property
    def _cause(self) -> tuple[str, str]:
        return _TRAINING if self.column.training else _RANDOM

    def _new_check(self) -> OutputCheck:
        return OutputCheck(dict.fromkeys(self.column.random, self._cause[0]))

    def _check_rows(self, process: Process, limits: Limits) -> list[OutputCheck | None]:
        pooled = [self._new_check() if group.others else None for group in self.column.groups]
        errors, rows = [], set[int]()
        try:
            for group, check in zip(self.column.groups, pooled, strict=True):
                for batch in group.others:
                    assert check
                    compared = infer(process, batch.inputs), batch.reference, batch.rankings
                    check.add(*compared)
                    errors.append(self._new_check().add(*compared).result(*limits).error)
                    rows.update(batch.rows)
        except CellError as error:
            if error.status != "unsupported":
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
        limits: Limits,
    ) -> Check:
        both = copy.deepcopy(rows) or self._new_check()
        both.add(timed, group.reference, group.rankings)
        if rows is None:
            return both.result(*limits)
        # The verdict is that of all rows, whichever were timed. Counting those twice at most
        # doubles the error, so more than that is a fault of the timed runs themselves.
        verdict, confirmed = rows.result(*limits), both.result(2 * limits[0], *limits[1:])
        return both.result(*limits) if confirmed.mismatch and not verdict.mismatch else verdict
