"""Measure a column, round by round, until its trials are made or its first place is settled."""

from collections.abc import Callable

from harness.orchestrator.measuring.interleaving import Outcome, Rounds
from harness.orchestrator.work import ColumnWork
from harness.results.ranking import MAX_ROUNDS, MIN_ROUNDS, first_place_undecided
from harness.results.records import Stopped, Trial
from harness.system.cache import Cache
from harness.system.progress import Progress


def measure_column(
    work: ColumnWork,
    machine: str,
    earlier: list[Trial],
    cache: Cache,
    progress: Progress,
    emit: Callable[[list[Outcome]], None],
) -> None:
    """Make the trials that `earlier` lacks. `emit` gets each as soon as it has ended."""
    cells = {cell.target.label: cell for cell in work.cells}
    trials = list(earlier)

    def keep(outcomes: list[Outcome]) -> None:
        emit(outcomes)
        for record, _ in outcomes:
            if isinstance(record, Stopped):
                del cells[record.target]
            else:
                trials.append(record)

    rounds = Rounds(work, machine, cache, progress, keep)
    planned = MIN_ROUNDS if work.settings.trials == "auto" else work.settings.trials
    number = 0
    while cells and (number < planned or _goes_on(work, trials, set(cells), number)):
        made = {trial.target for trial in trials if trial.round == number}
        count = f" of {planned}" if number < planned else " (first place undecided)"
        title = f"{work.title}, round {number + 1}{count}"
        rounds.run([cell for label, cell in cells.items() if label not in made], number, title)
        number += 1


def _goes_on(work: ColumnWork, trials: list[Trial], live: set[str], number: int) -> bool:
    if work.settings.trials != "auto" or number >= MAX_ROUNDS:
        return False
    if any(trial.round >= number for trial in trials):
        return True  # a round that an interrupted run had begun
    spent = sum(trial.seconds for trial in trials if trial.round >= MIN_ROUNDS)
    one_more = sum(trial.seconds for trial in trials if trial.round == number - 1)
    return spent + one_more <= work.settings.budget and first_place_undecided(
        [trial for trial in trials if trial.target in live],
        [group.info for group in work.groups],
        work.settings,
        {cell.target.label: cell.target.scenario for cell in work.cells},
    )
