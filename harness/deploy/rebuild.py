"""Rebuild the job of a stored cell, so that it can be run elsewhere exactly as it was measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import registry
from harness.build.exporter import Exporter
from harness.build.models import (
    FIRST_RELEASE,
    Described,
    ModelData,
    describe_model,
    first_release_identity,
)
from harness.build.prepare import prepare_column
from harness.build.requests import Preprocessing
from harness.build.work import ResolvedTarget, job_for
from harness.engine.probe import indexed_label
from harness.errors import BadInputError
from harness.matrix.reading import load_saved_matrix, saved_packages
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.protocol.job import Job
from harness.results.cell_settings import rebuilt, with_paths
from harness.results.journal import RunState
from harness.results.records import Trial
from harness.system.cache import Cache
from harness.system.progress import Progress


@dataclass(frozen=True)
class Deployment:
    job: Job  # as a trial gets it, with absolute paths
    model_files: Sequence[Path] = ()  # the user's own, which the job's model may read
    listed_files: Sequence[Path] = ()  # the model's `files`
    packages: Sequence[str | Path] = ()  # of the target
    index: str | None = None
    any_batch: bool = True  # the model's file takes other batch sizes
    data: ModelData | None = None
    constants: dict[str, object] = field(default_factory=dict)  # the inputs that have a `value`
    prompting: tuple[Preprocessing, Path] | None = None  # of a generation, with its files' folder


def rebuild(
    folder: Path, run: RunState, trial: Trial, progress: Progress, model: Described | None
) -> Deployment:
    """The settings are the stored ones. The model comes from the cache, or is exported again."""
    cell, workload = run.cells[trial.key], run.workloads[trial.key[:3]]
    if not registry.runtime(cell.spec.runtime).deploy_template:
        raise BadInputError(
            f"--out has no script for {cell.spec.title}: its plug-in is not installed here, or "
            "offers none; pick without --out"
        )
    matrix = load_saved_matrix(run.header.matrix, folder, trial.model, cell.spec.runtime)
    target = _asked(matrix.targets, trial.target, cell.spec.device)
    # A model that was lowered already lends the cell its precision, which hides an `auto`.
    spec = cell.spec.replace(**{"precision": "auto"} if target.precision == "auto" else {})
    stored = cell.settings or rebuilt(spec, trial.actual, workload, matrix.settings.mode)
    settings = with_paths(stored, target.options)
    resolved = ResolvedTarget(target=target, settings=settings, precision=cell.spec.precision)
    exporter = Exporter(Cache(progress), progress, matrix.settings.timeout)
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
        prepared = prepare_column(
            exporter, matrix.settings, model, trial.batch_size, [resolved], checked=False
        )
        for error in prepared.stopped.values():
            raise error
    except CellError as error:
        problem = f"cannot make {trial.model} for {trial.target} on this machine: {error}"
        raise BadInputError(problem) from None
    job = job_for(prepared.work.cells[0], prepared.work.groups, matrix.settings)
    files = [model.folder / file for file in model.description.files]
    constants = {
        name: spec.value for name, spec in model.spec.inputs.items() if spec.value is not None
    }
    any_batch = not (prepared.work.cells[0].artifact.fixed_batch or model.shapes.own_batch)
    packages, index = saved_packages(run.header.matrix, folder, target.label)
    return Deployment(
        Job.from_data(folder, job),
        files,
        model.spec.files or [],
        packages,
        index,
        any_batch,
        None if model.spec.generate else model.data,
        constants,
        (own, model.folder) if (own := model.description.prompting) else None,
    )


def _asked(targets: list[Target], label: str, device: str) -> Target:
    """The matrix's target of a cell. Probing may have made it several, named by their index."""
    index = device.partition(":")[2]
    return ({indexed_label(t, index): t for t in targets} | {t.label: t for t in targets})[label]
