"""Track each candidate's cost in the search so far, and whether it may still win."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.commands.tune.space import Candidate, Family
from harness.quality.intervals import tango
from harness.quality.records import LOWER_IS_BETTER, Quality
from harness.quality.verdict import (
    FEWEST_SMOOTH_SAMPLES,
    observed_loss,
    predicted_bound,
    samples_to_prove,
)
from harness.results.cells import Cell, Results
from harness.results.choice import Choice, cost_series
from harness.results.metrics import METRICS, Estimate, limited_by
from harness.results.records import Goal, Outcome, Tried
from harness.stats.stopping import MIN_ROUNDS

_SETTING_PENALTY = 1.02  # a setting must earn its place, or noise would pile up useless ones
_PRECISION_PENALTY = 1.05  # and so must a lower precision


@dataclass(frozen=True)
class Evidence:
    """Describes what is available to show that a lower precision is good enough."""

    guiding: int  # samples that the search scores
    confirming: int  # those that only the confirmation does
    max_drop: float
    smooth: bool = False  # the task gives a sample more scores than right and wrong


class Standings:
    def __init__(
        self,
        families: list[Family],
        searched: Results,
        confirmed: Choice | None,
        goal: Goal,
        evidence: Evidence,
    ) -> None:
        """Rank the candidates. `searched` must hold the cells of this model only."""
        self.families, self.goal, self.evidence, self._results = families, goal, evidence, searched
        every = {
            candidate.key: candidate
            for family in families
            for candidate in family.candidates.values()
        }
        self.cells: dict[Candidate, Cell] = {
            every[key]: cell
            for cell in searched.cells
            if (key := (cell.batch_size, cell.target)) in every and cell.status != "skipped"
        }
        objective = METRICS[goal.objective]
        self.costs = {
            candidate: cost_series(searched, cell, objective).shown
            for candidate, cell in self.cells.items()
            if cell.trials and objective.estimate(cell)
        }
        self._refuted = _refuted(confirmed, every) if confirmed else {}
        self.outcomes = {
            candidate: self._outcome(candidate, cell) for candidate, cell in self.cells.items()
        }
        self.eligible = sorted(self.having("eligible"), key=self.penalised_cost)

    @property
    def leader(self) -> Candidate | None:
        return next(iter(self.eligible), None)

    @property
    def can_prove_anything(self) -> bool:
        """Say whether a lower precision that changed no answer could be recommended."""
        if count := self.evidence.confirming:
            losses = (cell.quality.loss for cell in self.cells.values() if cell.quality)
            if self.evidence.smooth or any(loss and not loss.binary for loss in losses):
                return count >= FEWEST_SMOOTH_SAMPLES
            return tango(0, 0, count)[1] <= self.evidence.max_drop
        return "error" in self.goal.budgets

    def having(self, *outcomes: Outcome) -> list[Candidate]:
        return [
            candidate for candidate, (outcome, _) in self.outcomes.items() if outcome in outcomes
        ]

    def penalised_cost(self, candidate: Candidate) -> float:
        cost = self.costs[candidate] * (_PRECISION_PENALTY if candidate.family.is_lossy else 1)
        return cost * _SETTING_PENALTY ** np.count_nonzero(candidate.choices)

    def quality(self, candidate: Candidate) -> Quality | None:
        plain = self.cells.get(candidate.family.plain)
        return plain.quality if plain else None

    def excess(self, candidate: Candidate) -> float:
        """Return the factor by which a candidate misses the budgets."""
        return max([0, *self._shares(self.cells[candidate]).values()])

    def _shares(self, cell: Cell) -> dict[str, float]:
        """Return the fraction of each budget that a cell uses, except the quality budget."""
        estimates = {  # a screening round may have too few requests for a percentile
            name: limited_by(name, cell).estimate(cell) or METRICS[name].estimate(cell)
            for name in self.goal.budgets
            if name != "drop"
        }
        if "p99" in estimates and not estimates["p99"] and cell.trials:
            samples = [ns for trial in cell.trials for ns in trial.samples_ns[-trial.kept :]]
            estimates["p99"] = Estimate(float(np.percentile(samples, 95)) / 1e6, None)
        return {
            name: measured.value / (self.goal.budgets[name] or 1e-300) if measured else math.inf
            for name, measured in estimates.items()
        }

    def _outcome(self, candidate: Candidate, cell: Cell) -> tuple[Outcome, str | None]:
        if cell.status == "mismatch":
            return "inaccurate", cell.reason
        if cell.unranked:
            return "over_budget", cell.overloaded or cell.unranked
        if candidate not in self.costs:
            return "failed", f"{cell.status}: {cell.reason or 'the objective was not measured'}"
        if refuted := self._refuted.get(candidate) or self._refuted.get(candidate.family):
            return refuted
        over = [name for name, share in self._shares(cell).items() if share > 1]
        if "error" in over:
            return "inaccurate", f"its error is {'unknown' if cell.error is None else 'too large'}"
        if cell.lower_precision and (doubt := self._doubt(candidate)):
            return doubt
        return ("over_budget", f"its {over[0]} is over budget") if over else ("eligible", None)

    def _doubt(self, candidate: Candidate) -> tuple[Outcome, str] | None:
        """Say why a lower precision is unlikely to be confirmed, or return None."""
        quality, evidence = self.quality(candidate), self.evidence
        if not evidence.confirming or (evidence.guiding and not quality):
            by_error = "error" in self.goal.budgets
            return None if by_error else ("unproven", "nothing judges its quality")
        too_few = f"{evidence.confirming:,} samples are too few to prove its quality"
        if not (quality and quality.loss):
            return None if self.can_prove_anything else ("unproven", too_few)
        if quality.verdict == "lost":
            return "inaccurate", quality.reason
        if predicted_bound(quality.loss, evidence.confirming, benefit=1) <= evidence.max_drop:
            return None
        if not samples_to_prove(quality.loss, evidence.max_drop):
            return "inaccurate", observed_loss(quality.loss)
        return "unproven", too_few

    def as_records(self) -> list[Tried]:
        """Return a record of each candidate, the best first."""
        first = next((cell.quality for cell in self.cells.values() if cell.quality), None)
        records = []
        order = {
            c: (self.costs.get(c, math.inf), cell.status == "unsupported")
            for c, cell in self.cells.items()
        }
        for candidate in sorted(order, key=order.__getitem__):
            cell, quality = self.cells[candidate], self.quality(candidate)
            exact = cell.status == "ok" and not cell.lower_precision
            score = quality.score if quality else first.reference_score if first and exact else None
            records.append(
                Tried(
                    **cell.model_dump(include={"target", "batch_size", "error"}),
                    runtime=cell.spec.runtime,
                    precision=cell.spec.precision,
                    outcome=self.outcomes[candidate][0],
                    reason=self.outcomes[candidate][1],
                    cost=self.costs.get(candidate),
                    score=1 - score
                    if score is not None and first and first.metric in LOWER_IS_BETTER
                    else score,
                    trials=len(cell.trials),
                )
            )
        return records


def _refuted(
    confirmed: Choice, candidates: dict[tuple[int | None, str], Candidate]
) -> dict[Candidate | Family, tuple[Outcome, str]]:
    """Return the candidates and families that the confirmation ruled out, with the reasons."""
    refuted: dict[Any, tuple[Outcome, str]] = {}
    for cell, why in confirmed.not_candidates:
        if cell.status != "skipped" and (each := candidates.get((cell.batch_size, cell.target))):
            wrong = cell.status == "mismatch"
            refuted[each.family if wrong else each] = "inaccurate" if wrong else "failed", why
    for cell, misses in confirmed.over_budget:
        if not (each := candidates.get((cell.batch_size, cell.target))):
            continue
        for miss in misses:
            name, clear = miss.metric.name, not miss.measured or miss.measured.value > miss.limit
            if name == "drop":
                refuted[each.family] = "inaccurate", f"on fresh samples {cell.ruled_out}"
            elif name == "error":
                how = "was over budget" if clear else "may be over budget"
                refuted[each.family] = "inaccurate", f"on fresh samples its {name} {how}"
            elif clear or len(cell.trials) >= MIN_ROUNDS:
                refuted[each] = "over_budget", f"fresh trials do not show its {name} within budget"
    return refuted
