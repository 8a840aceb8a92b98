"""Race cells on one machine, round by round, until the stopping rule is satisfied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.build.cells import PreparedColumn
from harness.engine.checks import CellChecks
from harness.engine.rounds import Emit, Entrant, Outcome, Rounds
from harness.engine.trial import RunningTrial
from harness.quality.records import lower_precision_of
from harness.quality.verdict import is_exact, judge, quality_of
from harness.results.cells import speed_fit
from harness.results.figures import MeasuredRuns, items_per_run, trial_result
from harness.results.ranking import fits_of, series_of
from harness.results.records import CellKey, Stopped, Trial
from harness.stats.comparisons import Series
from harness.stats.stopping import FEWEST_ROUNDS, StoppingRule
from harness.system.cache import Cache
from harness.system.hardware.machine import usable_cpus
from harness.system.processes import deadline
from harness.system.progress import Progress

AfterRound = Callable[[float], None]  # called with the estimated share of the race that is done

_USUAL_ROUNDS = 4  # expected under `trials: auto`, for the progress estimate
_PATIENCE = 5  # after so many disturbed rounds in a row, the machine is not going to get quiet


@dataclass(frozen=True)
class Race:
    """Describes cells to measure against each other. A fleet sends it to one of its machines."""

    title: str
    columns: list[PreparedColumn]
    rule: StoppingRule
    earlier: Sequence[Trial] = ()  # a resumed race makes only the trials that these lack
    first_round: int = 0  # where earlier races of the same cells have used the numbers below it
    reserve_seconds: float = 0  # no optional round starts this close to the deadline
    trial_class: type[RunningTrial] = RunningTrial


class Racer:
    """Runs races on one machine, and keeps each cell's output checks from race to race."""

    def __init__(self) -> None:
        self._entrants: dict[tuple[CellKey, int, bool], Entrant] = {}

    def run(
        self,
        race: Race,
        cache: Cache,
        progress: Progress,
        emit: Emit,
        after_round: AfterRound | None = None,
    ) -> None:
        """Run rounds until the rule says to stop, and pass each finished trial to `emit`."""
        live, trials, rule = self._enter(race), list(race.earlier), race.rule
        rounds = Rounds(cache, progress, race.trial_class)

        def keep(outcomes: list[Outcome]) -> None:
            emit(outcomes)
            for record, _ in outcomes:
                if isinstance(record, Stopped):
                    del live[record.key]
                else:
                    trials.append(record)

        done = 0
        while due := _due(race, list(live.values()), trials, done):
            number = race.first_round + done
            finished = {trial.key for trial in trials if trial.round == number}
            done += 1
            if lacking := [entrant for entrant in due if entrant.cell.key not in finished]:
                count = "" if rule.trials == "auto" or race.first_round else f" of {rule.trials}"
                rounds.run(lacking, number, f"{race.title}, round {number + 1}{count}", keep)
                expected = max(_USUAL_ROUNDS, done + 1) if rule.trials == "auto" else rule.trials
                if after_round:
                    after_round(done / expected)

    def _enter(self, race: Race) -> dict[CellKey, Entrant]:
        models = {column.model for column in race.columns}
        self._entrants = {key: e for key, e in self._entrants.items() if key[0].model in models}
        entrants = {}
        for column in race.columns:
            for cell in column.cells:
                key = cell.key, column.seed, bool(column.scoring)
                if key not in self._entrants:
                    checks = CellChecks(column, keeps_answers=bool(race.rule.pairs))
                    self._entrants[key] = Entrant(cell, checks)
                entrants[cell.key] = self._entrants[key]
                entrants[cell.key].cell = cell
        if race.rule.pairs and len(entrants) == 2:
            old, new = entrants.values()
            new.checks.old = old.checks
        return entrants


def _due(race: Race, live: list[Entrant], trials: list[Trial], number: int) -> list[Entrant]:
    """List the entrants of the round of this number."""
    rule = race.rule
    if rule.takes_all(number):
        return live
    before = [trial for trial in trials if trial.round < race.first_round + number]
    seconds = [0.0] * number
    for trial in before:
        seconds[trial.round - race.first_round] += trial.seconds
    if not rule.allows(seconds) or deadline.left() <= race.reserve_seconds:
        return []
    latest = [trial for trial in before if trial.round >= race.first_round + number - _PATIENCE]
    if number >= _PATIENCE and all(trial.was_disturbed(usable_cpus()) for trial in latest):
        return []
    made = {entrant: [t for t in before if t.key == entrant.cell.key] for entrant in live}
    costs = _costs(made, rule)
    # A disturbed round is made again, so a cell that has had no other is still due.
    due = {e for e in live if e not in costs and (_is_valid(made[e]) or number < FEWEST_ROUNDS)}
    competitions: dict[object, list[Entrant]] = {}
    for entrant in costs:
        place = None if rule.per_item else (entrant.column.batch_size, entrant.cell.target.load)
        competitions.setdefault(place, []).append(entrant)
    for entrants in competitions.values():
        valid = [entrant for entrant in entrants if _is_valid(made[entrant])]
        exact = [costs[e] for e in valid if not _lower_precision(e, made[e][-1])]
        due |= {entrant for entrant in entrants if rule.needs_second_trial(costs[entrant], exact)}
        rivals = {costs[e]: e for e in valid if rule.pairs or _keeps_quality(e, made[e])}
        due |= {rivals[cost] for cost in (rule.undecided(list(rivals)) if rivals else [])}
    return [entrant for entrant in live if entrant in due]


def _costs(made: dict[Entrant, list[Trial]], rule: StoppingRule) -> dict[Entrant, Series]:
    """Return the costs that the verdict would use, for the cells with an undisturbed trial."""
    results, items, cpus = {}, {}, usable_cpus()
    for entrant, trials in made.items():
        column, info = entrant.column, entrant.cell.info
        groups = [group.info for group in column.groups]
        quiet = [trial for trial in trials if not trial.was_disturbed(cpus)]
        if measured := [MeasuredRuns.of(trial, groups, column.settings, info) for trial in quiet]:
            results[entrant] = [trial_result(runs, info, cpus) for runs in measured]
            items[entrant] = items_per_run(groups, info.load) if rule.per_item else 1
    fits = dict(zip(results, fits_of([*results.values()]), strict=True))
    return {e: series_of(speed_fit(fits[e]), results[e], items[e]) for e in results}


def _is_valid(trials: list[Trial]) -> bool:
    return all(trial.can_be_ranked for trial in trials)


def _lower_precision(entrant: Entrant, trial: Trial) -> str | None:
    asked, ran = entrant.cell.precision, trial.actual.precision
    return lower_precision_of(asked, ran, entrant.column.model_precision)


def _keeps_quality(entrant: Entrant, trials: list[Trial]) -> bool:
    scores, check = entrant.checks.scores, trials[-1].check
    if scores is None and not (scores := next((t.scores for t in trials if t.scores), None)):
        return True
    max_drop, lower = entrant.column.settings.max_drop, _lower_precision(entrant, trials[-1])
    exact = is_exact(check.error, check.tolerance, entrant.cell.precision, lower)
    return judge(quality_of(scores, max_drop), exact, max_drop).name == "kept"
