"""Lay out a machine's grid: which cells can run, and why each other cannot."""

from dataclasses import dataclass

from harness.errors import BadInputError, suggest
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.targets import Target
from harness.orchestrator.measuring.profiled_trial import why_not_profiled
from harness.orchestrator.preparing.describe import Described, batch_sizes
from harness.orchestrator.probe import Probed, unprobed
from harness.orchestrator.resolve import precision_label, resolve
from harness.orchestrator.work import ResolvedTarget
from harness.protocol.job import RuntimeSettings
from harness.registry import formats
from harness.results.cell_settings import without_paths
from harness.results.records import Failure, Machine, Planned, Stopped, TargetInfo
from harness.system.stopped import StoppedError

Models = dict[str, Described | StoppedError]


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
    found: Described | StoppedError | None,
    size: int | None,
    asked: Target,
    probed: Probed,
    profiled: bool,
) -> PlannedCell:
    if model.generate and not probed.target.scenario.under_load:
        on = {"generate": True}
        changes = {name: getattr(probed, name).model_copy(update=on) for name in ("target", "info")}
        probed = probed.model_copy(update=changes)
    target, info = probed.target, probed.info
    if isinstance(found, Described):
        info = info.model_copy(update={"precision": precision_label(probed, found)})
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
    if isinstance(found, StoppedError):
        return PlannedCell(target, info, found.failure, found.log)
    if profiled and (failure := why_not_profiled(target)):
        return PlannedCell(target, info, failure)
    try:
        return PlannedCell(target, info, resolved=resolve(probed, found, matrix.settings))
    except StoppedError as error:
        return PlannedCell(target, info, error.failure)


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
