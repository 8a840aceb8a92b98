"""Rebuild the job of a stored cell, so that it can be run elsewhere exactly as it was measured."""

from dataclasses import replace
from pathlib import Path

from harness import registry
from harness.build.cells import PlannedCell
from harness.build.exporter import Exporter, NotCachedError
from harness.build.models import (
    FIRST_RELEASE,
    Described,
    describe_model,
    first_release_identity,
)
from harness.build.prepare import prepare_column
from harness.deploy.deployment import Deployment, NotDeployableError
from harness.errors import BadInputError
from harness.matrix.reading import load_saved_matrix, saved_packages
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.results.cell_settings import rebuilt, with_paths
from harness.results.journal import CellState, RunState
from harness.results.records import Trial
from harness.system.cache import Cache
from harness.system.lock import machine_reserved
from harness.system.progress import Progress
from harness.tasks.catalog import TaskSpec


def rebuild(
    folder: Path, run: RunState, trial: Trial, progress: Progress, model: Described | None
) -> Deployment:
    """Rebuild a cell from its stored settings, with the model from the cache or a new export."""
    try:
        return _rebuild(folder, run, trial, progress, model, only_cached=True)
    except NotCachedError:
        with machine_reserved(progress):  # an export would disturb another command's timing
            return _rebuild(folder, run, trial, progress, model, only_cached=False)


def _rebuild(
    folder: Path,
    run: RunState,
    trial: Trial,
    progress: Progress,
    model: Described | None,
    only_cached: bool,
) -> Deployment:
    cell, workload = run.cells[trial.key], run.workloads[trial.key.column]
    if not registry.runtime(cell.spec.runtime).deploy_template:
        why = "its plug-in is not installed here, or offers no script"
        why = "that server is deployed already" if cell.spec.url else why
        raise NotDeployableError(f"no deployment can be written for {cell.spec.title}: {why}")
    matrix = load_saved_matrix(run.matrix, folder, trial.model, cell.spec.runtime)
    target = _asked(matrix.targets, trial.target, cell.spec.device)
    # A model that was lowered already lends the cell its precision, which hides an `auto`.
    spec = cell.spec.replace(**{"precision": "auto"} if target.precision == "auto" else {})
    stored = cell.settings or rebuilt(spec, trial.actual, workload, matrix.settings.mode)
    settings = with_paths(stored, target.options)
    planned = PlannedCell(key=trial.key, target=target, info=cell.spec, settings=settings)
    exporter = Exporter(Cache(progress), progress, matrix.settings.timeout, only_cached)
    try:
        first = run.header.harness == FIRST_RELEASE
        model = model or describe_model(
            matrix, matrix.models[0].at_commit(workload.commit), exporter, run.header.harness
        )
        identity, seed = model.identity, matrix.settings.seed
        if first:
            identity = first_release_identity(model.spec, model.description, model.shapes, seed)
        if identity != workload.identity:
            problem = f"{trial.model} has changed since it was measured; run the matrix again"
            raise BadInputError(problem)
        # Settling a task takes the reference's outputs, which `tune` may have left out.
        data, is_generated = model.data, model.spec.workload.uses_decoder
        if lacks_task := bool(data and data.scored and not workload.task and not is_generated):
            model = replace(model, data=data and replace(data, only_fitted=True))
        column, errors = prepare_column(
            exporter, matrix.settings, model, [planned], checked=lacks_task
        )
        for error in errors.values():
            raise error
    except CellError as error:
        problem = f"cannot make {trial.model} for {trial.target} on this machine: {error}"
        raise BadInputError(problem) from None
    task = workload.task or column.task or (model.data.dataset.task if model.data else None)
    if (not task or task.name == "unknown") and _was_deployed_as_classifier(model, cell):
        task = TaskSpec(name="classification")
    packages, index = saved_packages(run.matrix, folder, target.label)
    sketches = {key: own for t in cell.trials.values() for key, own in t.sketches.items()}
    return Deployment(
        column,
        column.cells[0],
        task,
        trial.check,
        sketches,
        trial.id,
        packages=packages,
        index=index,
    )


def _was_deployed_as_classifier(model: Described, cell: CellState) -> bool:
    """Say whether release 0.2 gave such a model a label as its answer, which must not change."""
    trials = cell.trials.values()
    if not (model.data and any(len((t.output_shapes or [[]])[0]) == 2 for t in trials)):
        return False
    if not model.data.scored:  # an input's `images`
        return bool(model.data.dataset.preprocessing.classes)
    by_agreement = any(trial.scores and trial.scores.metric == "agreement" for trial in trials)
    return model.data.dataset.as_in_0_2 and by_agreement


def _asked(targets: list[Target], label: str, device: str) -> Target:
    """Find a cell's target in the matrix, also where probing added a GPU index to its name."""
    index = device.partition(":")[2]
    return ({t.indexed_label(index): t for t in targets} | {t.label: t for t in targets})[label]
