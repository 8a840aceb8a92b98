"""Tune, and write each winner's deployment into the results folder."""

from itertools import count
from pathlib import Path

from harness.deploy.winners import deploy_winners
from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.orchestrator.run import FinishedRun
from harness.orchestrator.tuning.run import tune_matrix
from harness.results.cells import Results
from harness.results.records import Goal
from harness.system.processes.deadline import OutOfTimeError
from harness.system.progress import Progress


def tune_and_deploy(
    matrix: Matrix, goal: Goal, seconds: float, out: Path | None, progress: Progress, resume: bool
) -> tuple[FinishedRun, Results]:
    try:
        tuned = tune_matrix(matrix, goal, seconds, out, progress, resume)
    except OutOfTimeError:
        raise TimeoutError(f"{seconds:g} s is too short even to read the model") from None
    results, folder = tuned.run.summary, tuned.run.folder
    assert isinstance(results, Results)
    winners = [results.cell(r.model, r.batch_size, r.target) for r in results.recommendations]
    if winners and folder and not tuned.run.problem:
        if (folder / "deploy").exists():  # the user may have added to it
            names = (folder / f"deploy-earlier-{number}" for number in count(1))
            (folder / "deploy").rename(next(name for name in names if not name.exists()))
        try:
            one_each = len(matrix.models) > 1
            deploy_winners(
                [folder], results, winners, folder / "deploy", one_each, progress, tuned.models
            )
        except BadInputError as error:
            progress.notice(f"no deployment was written: {error}")
    return tuned.run, results
