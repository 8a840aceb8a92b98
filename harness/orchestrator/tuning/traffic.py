"""The traffic under which a goal's candidates are measured."""

from dataclasses import replace
from typing import Any

from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.matrix.settings import Settings
from harness.protocol.scenario import SAMPLES_FOR
from harness.results.race import FEWEST_ROUNDS
from harness.results.records import Goal

_FOR_P99 = SAMPLES_FOR["p99"] // FEWEST_ROUNDS  # in each trial


def with_traffic(matrix: Matrix, goal: Goal, seconds: float) -> Matrix:
    """Targets get the goal's rate, and trials are just long enough to confirm its budgets."""
    limit, keys = goal.budgets.get("p99"), dict[str, Any]()
    if goal.objective == "capacity":
        if goal.rate or not (limit or all(target.max_p99 for target in matrix.targets)):
            raise BadInputError(
                "--for capacity finds the rate that --max-p99 allows; give that, and no --rate"
            )
        keys = {"rate": "max", "max_p99": limit} if limit else {}
    elif goal.rate:
        keys = {"rate": goal.rate, "max_p99": None}
    renamed = {target.label: target.model_copy(update=keys) for target in matrix.targets}
    targets = list({target.label: target for target in renamed.values()}.values())
    rates = {target.rate for target in targets}
    if len(rates) > 1:
        raise BadInputError("tune takes one `rate` for all targets")
    [rate], given = rates, matrix.settings.model_dump()
    if rate and goal.objective == "throughput":
        raise BadInputError(
            "at a rate, the throughput is that rate; leave it out, or use --for capacity"
        )
    if rate and matrix.settings.percentile:  # no `duration` is given
        given["duration"] = max(seconds / 60, _FOR_P99 / rate if limit and rate != "max" else 0)
        given["percentile"] = 99 if rate == "max" else None
    elif limit and not rate and given["average_last"] < _FOR_P99:
        given |= {"runs": _FOR_P99 + 10, "average_last": _FOR_P99}

    def named(patterns: list[str]) -> list[str]:
        return patterns + [renamed[each].label for each in patterns if keys and each in renamed]

    return replace(
        matrix,
        settings=Settings.model_validate(given),
        targets=targets,
        only=named(matrix.only),
        exclude=[
            r.model_copy(update={"target": r.target and named(r.target)}) for r in matrix.exclude
        ],
        keys=matrix.keys
        | {("targets", t.label): matrix.keys["targets", old] for old, t in renamed.items()},
    )
