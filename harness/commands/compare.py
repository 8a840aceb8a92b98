"""`harness compare` on two models: one run, in which old and new are interleaved on each target."""

import math
from dataclasses import dataclass
from pathlib import Path

from harness.build.work import ColumnWork
from harness.digests import file_digest
from harness.engine.plan import PlannedColumn, Survey
from harness.engine.race import race
from harness.engine.rounds import Entrant, Rounds
from harness.engine.session import FinishedRun, RunContext, run_matrix
from harness.errors import BadInputError
from harness.executors.local import LocalExecutor
from harness.matrix.matrix import Matrix
from harness.quality.outputs import OutputCheck, worst
from harness.results.gate import interleaved, is_within
from harness.results.records import Gate, OutputChange, Workload
from harness.stats.comparisons import Series
from harness.stats.stopping import MIN_ROUNDS
from harness.system.cache import Cache
from harness.system.progress import Progress


def compare_models(matrix: Matrix, gate: Gate, out: Path | None, progress: Progress) -> FinishedRun:
    """The matrix has two models: the old, and then the new."""
    executor = _PairExecutor(Cache(progress), progress, limit=gate.fail_above)
    return run_matrix(matrix, out, progress, executor=executor, gate=gate)


@dataclass
class _PairExecutor(LocalExecutor):
    limit: float | None = None
    pairs: int = 1

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: RunContext) -> None:
        [(survey, columns)] = grids
        machine, by_size = survey.machine.id, dict[int | None, list[PlannedColumn]]()
        for column in columns:
            by_size.setdefault(column.batch_size, []).append(column)
        if all(len(both) < 2 for both in by_size.values()):
            sizes = " and ".join(map(str, by_size))
            raise BadInputError(f"the models' batch sizes are fixed at {sizes}; give one --shape")
        context.lay_out(columns, machine)
        self.pairs = max(1, sum(len(both[0].runnable) for both in by_size.values()))
        for size, both in by_size.items():
            works = [left[0] for column in both if (left := context.prepare(column, machine))]
            if len(works) == 2:
                workloads = (r for r in context.recorder.records if isinstance(r, Workload))
                change = {"change_from_old": _output_change(*works)}
                context.recorder.add([*workloads][-1].replace(**change))
            entrants = [Entrant(work, cell) for work in works for cell in work.cells]
            for label in dict.fromkeys(each.cell.target.label for each in entrants):
                pair = [each for each in entrants if each.cell.target.label == label]
                for entrant in pair:
                    entrant.outputs.keeps_answers = True
                if len(pair) == 2:
                    pair[1].outputs.old = pair[0].outputs
                rounds, emit = (
                    Rounds(machine, self.cache, self.progress),
                    context.recorder.add_with_logs,
                )
                race(pair, f"batch {size}", rounds, self._undecided, emit)

    def _undecided(self, costs: dict[Series, Entrant]) -> list[Series]:
        pair = list(costs)
        if any(len(cost.logs) < MIN_ROUNDS for cost in pair):
            return pair
        if len(pair) < 2:
            return []
        change = interleaved(pair[0], pair[1], self.limit, sequential=True, pairs=self.pairs)
        if self.limit is None:
            return pair if change.verdict == "inconclusive" else []
        return [] if change.verdict == "regression" or is_within(change, self.limit) else pair


def _output_change(old: ColumnWork, new: ColumnWork) -> OutputChange:
    """From the two references, so that no runtime's own error is in it."""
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
