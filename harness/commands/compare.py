"""Implement `harness compare` for two models, interleaving old and new on each target."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.build.cells import PreparedColumn
from harness.digests import file_digest
from harness.engine.plan import PlannedColumn
from harness.engine.probe import Survey
from harness.engine.race import Race
from harness.engine.session import Executor, FinishedRun, Session, run_session
from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.quality.outputs import OutputCheck, worst
from harness.results.records import Gate, OutputChange


def compare_models(matrix: Matrix, gate: Gate, executor: Executor, out: Path | None) -> FinishedRun:
    """Measure the matrix's two models against each other. The first is the old one."""

    def work(session: Session) -> None:
        executor.on_each_kind(session.surveys, partial(_race_pairs, session, gate))

    return run_session("compare", work, matrix, executor, out, gate=gate)


def _race_pairs(session: Session, gate: Gate, survey: Survey) -> None:
    columns, by_size = session.columns(survey), dict[int | None, list[PlannedColumn]]()
    for column in columns:
        by_size.setdefault(column.place[1], []).append(column)
    if all(len(both) < 2 for both in by_size.values()):
        sizes = " and ".join(map(str, by_size))
        raise BadInputError(f"the models' batch sizes are fixed at {sizes}; give one --shape")
    session.lay_out(columns)
    pairs = max(1, sum(len(both[0].runnable) for both in by_size.values()))
    rule = replace(session.rule, pairs=pairs, max_slowdown=gate.fail_above)
    for size, both in by_size.items():
        prepared = list(filter(None, map(session.prepare, both)))
        if len(prepared) == 2 and (record := prepared[1].record):
            prepared[1].record = record.replace(change_from_old=_output_change(*prepared))
        for target in dict.fromkeys(cell.key.target for c in prepared for cell in c.cells):
            pair = [
                column.replace(cells=[cell for cell in column.cells if cell.key.target == target])
                for column in prepared
            ]
            session.race(Race(f"batch {size}", pair, rule))


def _output_change(old: PreparedColumn, new: PreparedColumn) -> OutputChange:
    """Compare the two models' reference outputs, so that no runtime's own error counts."""
    problem = old.unchecked or new.unchecked
    given = [[file_digest(t.file) for group in w.groups for t in group.inputs] for w in (old, new)]
    if problem or given[0] != given[1]:
        return OutputChange(batch_size=new.batch_size, problem=problem or "their inputs differ")
    random = dict.fromkeys([*old.random, *new.random], "is random")
    check = worst(
        [
            OutputCheck(random).add(after.reference, before.reference).result(math.inf, False)
            for before, after in zip(old.groups, new.groups, strict=True)
        ]
    )
    return OutputChange(
        batch_size=new.batch_size,
        problem=(check.mismatch or check.unchecked) if check.error is None else None,
        **check.model_dump(include={"error", "cosine", "top1_agreement"}),
    )
