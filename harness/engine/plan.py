"""Lay out a machine's grid: which cells can run, and why each other cannot."""

from dataclasses import dataclass

from harness import registry
from harness.build.models import Described, batch_sizes
from harness.build.work import ResolvedTarget
from harness.commands.profile import why_not_profiled
from harness.engine.probe import Probed, unprobed
from harness.errors import BadInputError, suggest
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.failures import CellError, UnsupportedError, describe
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec
from harness.registry import formats
from harness.results.cell_settings import without_paths
from harness.results.records import Failure, Machine, Planned, Stopped, TargetInfo

Models = dict[str, Described | CellError]


@dataclass(frozen=True)
class Survey:
    """A machine, and what the matrix's targets come to on it."""

    machine: Machine
    probed: list[Probed]


@dataclass(frozen=True)
class PlannedCell:
    target: Target
    info: TargetInfo
    failure: Failure | None = None  # known before anything is prepared
    log: str = ""
    resolved: ResolvedTarget | None = None  # where there is no failure

    @property
    def stored_settings(self) -> RuntimeSettings | None:
        return without_paths(self.resolved.settings, self.target.options) if self.resolved else None


@dataclass(frozen=True)
class PlannedColumn:
    """A model at one batch size, with a cell for each target."""

    model: str
    batch_size: int | None
    described: Described | None
    cells: list[PlannedCell]

    @property
    def runnable(self) -> list[ResolvedTarget]:
        return [cell.resolved for cell in self.cells if cell.resolved]

    def planned(self, machine: str) -> list[Planned]:
        return [
            Planned(
                machine=machine, model=self.model, batch_size=self.batch_size,
                target=cell.target.label, spec=cell.info, settings=cell.stored_settings,
            )
            for cell in self.cells
        ]  # fmt: skip

    def stopped(self, machine: str, target: str, failure: Failure) -> Stopped:
        return Stopped(
            machine=machine, model=self.model, batch_size=self.batch_size,
            target=target, failure=failure,
        )  # fmt: skip


def targets_in_use(matrix: Matrix, models: Models) -> list[Target]:
    """Only these are probed, so that a runtime which no cell needs is never imported."""
    return [
        target
        for target in matrix.targets
        if any(
            not matrix.why_skipped(model.label, size, target)
            for model in matrix.models
            if model.format_for(target.runtime_spec)
            for size in batch_sizes(matrix, model, models.get(model.label))
        )
    ]


def plan_columns(
    matrix: Matrix, models: Models, probed: list[Probed], profiled: bool
) -> list[PlannedColumn]:
    """Every column of the matrix on one machine."""
    _check_options(matrix, probed)
    by_label: dict[str, list[Probed]] = {}
    for each in probed:
        by_label.setdefault(each.asked, []).append(each)
    rows = [
        (target, each)
        for target in matrix.targets
        for each in by_label.get(target.label) or [unprobed(target)]
    ]
    columns = []
    for model in matrix.models:
        found = models.get(model.label)
        for size in batch_sizes(matrix, model, found):
            cells = [_cell(matrix, model, found, size, *row, profiled) for row in rows]
            described = found if isinstance(found, Described) else None
            columns.append(PlannedColumn(model.label, size, described, cells))
    return columns


def _cell(
    matrix: Matrix,
    model: ModelSpec,
    found: Described | CellError | None,
    size: int | None,
    asked: Target,
    probed: Probed,
    profiled: bool,
) -> PlannedCell:
    if model.generate and not probed.target.scenario.under_load:
        on = {"generate": True}
        changes = {name: getattr(probed, name).replace(**on) for name in ("target", "info")}
        probed = probed.replace(**changes)
    target, info = probed.target, probed.info
    if isinstance(found, Described):
        info = info.replace(precision=precision_label(probed, found))
    skipped = matrix.why_skipped(model.label, size, asked) or (
        matrix.is_excluded(model.label, size, target) and "excluded by the matrix"
    )
    if skipped:
        return PlannedCell(target, info, Failure(status="skipped", reason=skipped))
    if not model.format_for(target.runtime_spec):
        reason = f"{target.runtime_spec.title} does not load {formats()[model.format].title} files"
        return PlannedCell(target, info, Failure(status="unsupported", reason=reason))
    if probed.failure or found is None:
        return PlannedCell(target, info, probed.failure, probed.log)
    if isinstance(found, CellError):
        return PlannedCell(target, info, Failure.of(found), found.log)
    if profiled and (failure := why_not_profiled(target)):
        return PlannedCell(target, info, failure)
    try:
        return PlannedCell(target, info, resolved=resolve(probed, found, matrix.settings))
    except CellError as error:
        return PlannedCell(target, info, Failure.of(error))


def _check_options(matrix: Matrix, probed: list[Probed]) -> None:
    problems = [
        matrix.locate(
            "targets", each.asked, ["options"],
            f"{each.target.kind} has no property {name}; {suggest(name, each.known_options)}",
        )
        for each in probed
        for name in each.target.options
        if each.known_options is not None and name not in each.known_options
    ]  # fmt: skip
    if problems:
        raise BadInputError(*dict.fromkeys(problems))


def resolve(probed: Probed, model: Described, settings: Settings) -> ResolvedTarget:
    """Raises CellError where the runtime cannot do what the target asks."""
    target, own = probed.target, model.description.precision
    runtime, precision = target.runtime_spec, precision_label(probed, model)
    if target.precision not in ("fp32", "auto", own) and own != "fp32":
        reason = f"the model is {own} already, so it is not converted to {target.precision}"
        raise UnsupportedError(reason, remedy="start from the fp32 model")
    if precision not in (*runtime.precisions, "auto", own):
        raise UnsupportedError(f"{runtime.title} cannot be set to {precision}")
    if model.spec.generate and not target.generate:
        reason = "a generation is measured one request at a time"
        raise UnsupportedError(reason, remedy="leave out `rate` and `concurrency`")
    if target.generate and not (runtime.generates and target.host == "python"):
        who = f"the {target.host} host" if runtime.generates else runtime.title
        raise UnsupportedError(f"{who} is not set up to generate")
    cell = CellSpec(
        device=target.kind,
        index=target.device_index,
        host=target.host,
        precision="auto" if target.precision == "auto" else precision,
        threads=target.threads or probed.thread_limit,
        options=target.options,
        clients=target.scenario.clients,
        inference_only=settings.mode == "inference_only",
        model_precision=own,
        shapes_vary=len(model.shapes.groups) > 1,
        stateful_module=bool(model.description.recipe and model.description.recipe.state),
        generates=target.generate,
        version=probed.info.version,
        architecture=probed.architecture,
        processor=probed.processor,
        cores=probed.cores,
        device_precisions=probed.device_precisions,
    )
    try:
        resolved = registry.resolve(target.runtime, cell)
    except Exception as error:  # a plug-in's mistake costs only its own cells
        raise CellError(**describe(error), phase="resolve") from error
    return ResolvedTarget(target=target, settings=resolved, precision=precision)


def precision_label(probed: Probed, model: Described) -> str:
    """The target's precision, or the model's own where that is lower."""
    own = model.description.precision
    return own if own != "fp32" else probed.target.precision or "fp32"
