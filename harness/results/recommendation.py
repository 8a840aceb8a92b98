"""Which target to deploy. The terminal, grid.md, the report and `pick` all say what this does."""

import math
from collections.abc import Sequence

from harness import registry
from harness.matrix.settings import Settings
from harness.results.cells import Cell, Recommendation
from harness.results.ranking import speed
from harness.stats.comparisons import levelled, ratio_of
from harness.stats.stopping import lead_of

ENGINES = (
    "these are plain greedy loops: the vendors' own generation engines were 1.2 to 1.6 times "
    "faster than a plain export"
)
_WIDEST = 1  # a larger bound tells nothing


def recommend(ranked: Sequence[Cell], settings: Sequence[Settings]) -> Recommendation | None:
    """Among cells of one column, or None where all lose too much. `settings` are their runs'."""
    if not (cells := [cell for cell in ranked if not cell.ruled_out]):
        return None
    costs = {speed(cell): cell for cell in cells}
    close_enough = min(each.close_enough for each in settings)
    lead = lead_of(list(costs), sequential=any(each.trials == "auto" for each in settings))
    leader = costs[lead.leader]
    ratios = {cell.target: max(1, ratio_of(cost, lead.leader)) for cost, cell in costs.items()}
    rivals = sorted((cell for cell in cells if cell is not leader), key=lambda c: ratios[c.target])
    # Other programs slow some runtimes far more than others, which interleaving cannot cancel.
    disturbed = bool(rivals) and any(w.code == "busy_machine" for c in cells for w in c.warnings)
    settled = lead.within is not None and lead.within <= close_enough and not disturbed

    others = [cell for cell in ranked if cell.ruled_out]
    reason = _standing(leader, rivals, ratios, lead.within, close_enough)
    if others and not rivals:
        reason = f"{leader.target} is the only target that is shown to keep the quality"
    if disturbed:
        reason = f"{leader.target} leads, but the machine was busy, so that is unproven"
    if others and rivals and not disturbed:
        reason = f"Of those that keep the quality, {reason}"
    exact = None
    if precision := leader.lower_precision:
        exact_ones = [cost for cost, cell in costs.items() if not cell.lower_precision]
        exact = costs[levelled(exact_ones)[0]].target if exact_ones else None
    if precision and leader.quality:
        reason += f"; in {precision} {leader.quality.reason}"
    elif precision:
        reason += f"; it computes in {precision}, whose accuracy has not been judged on data"
        reason += (
            f", and the best exact target is {exact}, {slower(ratios[exact])}" if exact else ""
        )
    gains = {ratio_of(lead.leader, speed(cell)): cell for cell in others}
    tempting = gains[max(gains)] if max(gains, default=0) > 1 + close_enough else None
    if tempting:
        reason += f"; {tempting.target} is {times(max(gains))} faster, but {tempting.ruled_out}"
    if precision and leader.generation and leader.generation.agreement is not None:
        reason += (
            f"; it chooses the reference's token at {leader.generation.agreement:.0%} of steps"
        )
    if leader.generation:
        reason += f"; {ENGINES}"
    if leader.quality and not leader.quality.labels_fit:
        reason = f"The labels prove nothing, so agreement with the reference decides. {reason}"
    baseline = next((cell.target for cell in rivals if _is_plain(cell)), None)
    baseline = None if _is_plain(leader) else baseline
    return Recommendation(
        **leader.model_dump(include={"machine", "model", "batch_size", "target"}),
        **registry.scenario_keys(leader.spec),
        within=lead.within,
        settled=settled,
        reason=f"{reason}.",
        as_good=[cell.target for cell in rivals if ratios[cell.target] <= 1 + close_enough],
        exact_target=exact,
        unproven_target=tempting.target if tempting else None,
        baseline=baseline,
        gain=ratios[baseline] if baseline else None,
    )


def times(ratio: float) -> str:
    """With as many digits as matter: 1.03x, 2.6x, 168x."""
    return f"{ratio:.{2 if ratio < 1.5 else 1 if ratio < 10 else 0}f}x"


def slower(ratio: float) -> str:
    return f"{times(ratio)} slower"


def _standing(
    leader: Cell,
    rivals: list[Cell],
    ratios: dict[str, float],
    within: float | None,
    close_enough: float,
) -> str:
    name = leader.target
    if not rivals:
        unproven = ", and one trial leaves that figure unproven" if within is None else ""
        where = f" at {load}" if (load := leader.spec.scenario.qualifier) else ""
        return f"{name} is the only target with a valid figure{where}{unproven}"
    second = rivals[0].target
    if within is None:
        return f"{name} leads, but with one trial that is unproven"
    if within == 0 and all((cell.rank or 0) > (leader.rank or 0) for cell in rivals):
        return f"{name} is fastest; the next, {second}, is {slower(ratios[second])}"
    if within == 0:
        return f"{name} leads, and no other target is likely to be faster"
    if within <= close_enough:
        return f"{name} leads, and is at most {_rounded_up(within)} slower than the fastest"
    bound = (
        f"could be up to {_rounded_up(within)} slower than another"
        if within < _WIDEST
        else "is unproven"
    )
    return f"{name} leads, but {bound}; more trials would settle it"


def _rounded_up(share: float) -> str:
    return f"{max(1, math.ceil(100 * share))}%"


def _is_plain(cell: Cell) -> bool:
    spec = cell.spec
    unchanged = spec.precision == "fp32" and not (spec.options or spec.threads or spec.packages)
    return spec.runtime == registry.BASELINE_RUNTIME and unchanged
