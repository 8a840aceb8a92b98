"""Lay out a machine's grid: the settings of each cell that can run, and why each other cannot."""

from dataclasses import dataclass, replace

from harness import registry
from harness.build.cells import PlannedCell
from harness.build.models import Described, Models, batch_sizes
from harness.engine.probe import Probed, Survey, unprobed
from harness.errors import BadInputError, suggest
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.settings import Settings
from harness.matrix.support import cell_spec, check_target, why_not_loadable
from harness.matrix.targets import Target
from harness.protocol.failures import CellError, UnsupportedError, describe
from harness.protocol.job import RuntimeSettings
from harness.protocol.workload import Plan
from harness.results.records import CellKey, Failure


@dataclass(frozen=True)
class PlannedColumn:
    """Holds a model at one batch size, with a cell for each target."""

    described: Described | None
    cells: list[PlannedCell]

    @property
    def place(self) -> tuple[str, int | None]:
        """Return the column's model and batch size."""
        return self.cells[0].key.model, self.cells[0].key.batch_size

    @property
    def runnable(self) -> list[PlannedCell]:
        return [cell for cell in self.cells if not cell.failure]

    def on(self, machine: str) -> "PlannedColumn":
        """Return the same column for an identical machine."""
        cells = [cell.replace(key=cell.key._replace(machine=machine)) for cell in self.cells]
        return replace(self, cells=cells)


def targets_in_use(matrix: Matrix, models: Models) -> list[Target]:
    """List the targets that some cell needs, so that no other runtime is probed or imported."""
    return [
        target
        for target in matrix.targets
        if any(
            not matrix.why_skipped(model.label, size, target)
            for model in matrix.models
            if not why_not_loadable(model, target.runtime_spec, _plan_of(models.get(model.label)))
            for size in batch_sizes(matrix, model, models.get(model.label))
        )
    ]


def _plan_of(described: Described | CellError | None) -> Plan | None:
    return described.description.plan if isinstance(described, Described) else None


def plan_columns(matrix: Matrix, models: Models, survey: Survey) -> list[PlannedColumn]:
    """Plan every column of the matrix on one machine."""
    by_label: dict[str, list[Probed]] = {}
    for probed in survey.probed:
        by_label.setdefault(probed.asked, []).append(probed)
    rows = [
        (target, probed)
        for target in matrix.targets
        for probed in by_label.get(target.label) or [unprobed(target)]
    ]
    columns = []
    for model in matrix.models:
        described = models.get(model.label)
        for size in batch_sizes(matrix, model, described):
            cells = []
            for asked, probed in rows:
                key = CellKey(survey.machine.id, model.label, size, probed.target.label)
                cell = plan_cell(key, probed, model, described, matrix.settings)
                skipped = matrix.why_skipped(model.label, size, asked)
                if not skipped and matrix.is_excluded(model.label, size, probed.target):
                    skipped = "excluded by the matrix"
                if skipped:
                    cell.failure, cell.log = Failure(status="skipped", reason=skipped), ""
                cells.append(cell)
            columns.append(
                PlannedColumn(described if isinstance(described, Described) else None, cells)
            )
    return columns


def plan_cell(
    key: CellKey,
    probed: Probed,
    model: ModelSpec,
    described: Described | CellError | None,
    settings: Settings,
) -> PlannedCell:
    """Plan one cell. `described` is None if the model was not read, since it is skipped."""
    runtime, workload = probed.target.runtime_spec, model.workload
    info = probed.info.replace(**{workload.key: True} if workload.key else {})
    if isinstance(described, Described) and described.description.precision != "fp32":
        info = info.replace(precision=described.description.precision)
    cell = PlannedCell(key=key, target=probed.target, info=info)
    if reason := why_not_loadable(model, runtime, _plan_of(described)):
        cell.failure = Failure(status="unsupported", reason=reason)
    elif probed.failure or described is None:
        cell.failure, cell.log = probed.failure, probed.log
    elif isinstance(described, CellError):
        cell.failure, cell.log = Failure.of(described), described.log
    else:
        try:
            _check_one_sample(probed.target, key.batch_size)
            cell.settings = _resolve(probed, info.precision, described, settings)
        except CellError as error:
            cell.failure = Failure.of(error)
    return cell


def _check_one_sample(target: Target, batch_size: int | None) -> None:
    if target.is_called and batch_size != 1:
        remedy = "measure it at batch size 1" + ", with `max_batch`" * target.served
        raise UnsupportedError("a request to a server holds one sample", remedy)


def _threads(probed: Probed, model: Described) -> int | None:
    """Return a cell's threads. A server's worker processes share the cores."""
    target = probed.target
    processes = 1 if model.spec.workload.uses_decoder else target.server_workers or 1
    if processes > 1 and target.on_cpu and target.runtime_spec.sets_threads:
        return target.threads or max(1, probed.cores // processes)
    return target.threads or probed.thread_limit


def _resolve(
    probed: Probed, precision: str, model: Described, settings: Settings
) -> RuntimeSettings:
    """Resolve a cell's settings, once. Raises CellError where it cannot run as asked."""
    target, stored, workload = probed.target, model.description.precision, model.spec.workload
    if target.precision not in ("fp32", "auto", stored) and stored != "fp32":
        reason = f"the model is {stored} already, so it is not converted to {target.precision}"
        raise UnsupportedError(reason, "start from the fp32 model")
    check_target(target, workload, stored)
    cell = replace(
        cell_spec(target, precision, workload, settings),
        threads=_threads(probed, model),
        model_precision=stored,
        shapes_vary=len(model.shapes.groups) > 1,
        stateful_module=bool(model.description.recipe and model.description.recipe.state),
        version=probed.info.version,
        architecture=probed.architecture,
        processor=probed.processor,
        cores=probed.cores,
        device_precisions=probed.device_precisions,
    )
    try:
        return registry.resolve(target.runtime, cell)
    except Exception as error:  # a plug-in's mistake fails only its own cells
        raise CellError(**describe(error), phase="resolve") from error


def check_options(matrix: Matrix, targets: list[Probed]) -> None:
    """Raise BadInputError for an option that its device does not know."""
    problems = [
        matrix.locate(
            "targets", probed.asked, ["options"],
            f"{probed.target.kind} has no property {name}; {suggest(name, probed.known_options)}",
        )
        for probed in targets
        for name in probed.target.options
        if probed.known_options is not None and name not in probed.known_options
    ]  # fmt: skip
    if problems:
        raise BadInputError(*dict.fromkeys(problems))
