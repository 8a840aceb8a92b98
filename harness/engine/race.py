"""Measure a column, round by round, until its trials are made or its recommendation is settled."""

from collections.abc import Callable, Iterable

from harness.build.work import ColumnWork
from harness.engine.rounds import Entrant, Outcome, Rounds
from harness.matrix.settings import Settings
from harness.protocol.load import Scenario
from harness.quality.records import lower_precision_of
from harness.quality.verdict import is_exact, judge, quality_of
from harness.results.figures import MeasuredRuns
from harness.results.ranking import speed_so_far
from harness.results.records import Stopped, Trial
from harness.stats.comparisons import Series
from harness.stats.stopping import FEWEST_ROUNDS, MAX_ROUNDS, MIN_ROUNDS, still_open
from harness.system.cache import Cache
from harness.system.progress import Progress

# Which entrants get another round under `trials: auto`, given the costs of those that are right.
Rule = Callable[[dict[Series, Entrant]], Iterable[Series]]

_USUAL_ROUNDS = 4  # of `auto`, for telling how far a column has come


def measure_column(
    work: ColumnWork,
    machine: str,
    earlier: list[Trial],
    cache: Cache,
    progress: Progress,
    emit: Callable[[list[Outcome]], None],
    after_round: Callable[[float], None] = lambda share_done: None,
) -> None:
    """Make the trials that `earlier` lacks. `emit` gets each as soon as it has ended."""
    entrants = [Entrant(work, cell) for cell in work.cells]
    rounds = Rounds(machine, cache, progress)
    race(entrants, work.title, rounds, contenders, emit, earlier, after_round)


def contenders(costs: dict[Series, Entrant]) -> list[Series]:
    """The usual Rule: those that may still be the fastest of their column."""
    rivals: dict[tuple[int | None, Scenario], list[Series]] = {}
    for cost, entrant in costs.items():
        rivals.setdefault((entrant.work.batch_size, entrant.cell.target.scenario), []).append(cost)
    return [
        cost
        for each in rivals.values()
        for cost in still_open(each, costs[each[0]].work.settings.close_enough)
    ]


def race(
    entrants: list[Entrant],
    title: str,
    rounds: Rounds,
    rule: Rule,
    emit: Callable[[list[Outcome]], None],
    earlier: Iterable[Trial] = (),
    after_round: Callable[[float], None] = lambda share_done: None,
) -> None:
    """A resumed run goes through its earlier rounds again, and makes only what they lack."""
    settings, trials = entrants[0].work.settings, list(earlier)
    live = {entrant.key: entrant for entrant in entrants}

    def keep(outcomes: list[Outcome]) -> None:
        emit(outcomes)
        for record, _ in outcomes:
            if isinstance(record, Stopped):
                del live[record.key[1:]]
            else:
                trials.append(record)

    number, auto = 0, settings.trials == "auto"
    while due := _due(list(live.values()), trials, number, settings, rule):
        made = {trial.key[1:] for trial in trials if trial.round == number}
        number += 1
        if lacking := [entrant for entrant in due if entrant.key not in made]:
            count = "" if auto else f" of {settings.trials}"
            rounds.run(lacking, number - 1, f"{title}, round {number}{count}", keep)
            after_round(number / (max(_USUAL_ROUNDS, number + 1) if auto else int(settings.trials)))


def _due(
    live: list[Entrant], trials: list[Trial], number: int, settings: Settings, rule: Rule
) -> list[Entrant]:
    if settings.trials != "auto":
        return live if number < settings.trials else []
    if number < FEWEST_ROUNDS:
        return live
    before = [trial for trial in trials if trial.round < number]
    spent = sum(trial.seconds for trial in before if trial.round >= MIN_ROUNDS)
    one_more = sum(trial.seconds for trial in before if trial.round == number - 1)
    if number >= MAX_ROUNDS or (number >= MIN_ROUNDS and spent + one_more > settings.budget):
        return []
    costs = {}
    for entrant in live:
        own = [trial for trial in before if trial.key[1:] == entrant.key]
        if _may_be_recommended(entrant, own):
            groups, scenario = [g.info for g in entrant.work.groups], entrant.cell.target.scenario
            measured = [MeasuredRuns.of(trial, groups, settings, scenario) for trial in own]
            costs[speed_so_far(measured)] = entrant
    chosen = set(rule(costs))
    return [entrant for cost, entrant in costs.items() if cost in chosen]


def _may_be_recommended(entrant: Entrant, trials: list[Trial]) -> bool:
    if any(trial.check.mismatch or trial.overloaded for trial in trials):
        return False
    scored = next((trial for trial in reversed(trials) if trial.scores), None)
    if entrant.outputs.keeps_answers or not (scored and scored.scores):
        return True
    check, max_drop, cell = scored.check, entrant.work.settings.max_drop, entrant.cell
    own = cell.precision if cell.own_precision else "fp32"
    lower = lower_precision_of(cell.precision, scored.actual.precision, own)
    exact = is_exact(check.error, check.tolerance, cell.precision, lower)
    return judge(quality_of(scored.scores, max_drop), exact, max_drop).name == "kept"
