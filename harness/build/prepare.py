"""Prepare a column: its inputs, its reference, and the model in the form each cell needs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.build import operators
from harness.build.artifacts import Artifacts
from harness.build.exporter import Exporter
from harness.build.models import Described
from harness.build.reference import add_reference
from harness.build.requests import MadeInputs, MakeInputs
from harness.build.work import CellWork, ColumnWork, Group, ResolvedTarget
from harness.matrix.axes import BATCH
from harness.matrix.settings import Settings
from harness.matrix.shapes import guessed_axes
from harness.protocol.failures import CellError, ExternalError, InvalidError, UnsupportedError
from harness.protocol.format import MODULE
from harness.quality.scoring import Scoring
from harness.quality.verdict import LABELS_MISFIT, labels_fit
from harness.results.records import CellWarning, GroupInfo, InputInfo, Workload
from harness.system.hardware.machine import available_memory
from harness.system.processes.background import in_background

_ITEM_BYTES = {"bfloat16": 2, "string": 64}
_SHARE_OF_MEMORY = 0.5  # a runtime needs at least as much again as the inputs
_COPIES_AT_ONCE = 16  # of its weights, while a model is exported and run at the same time


@dataclass(frozen=True)
class Prepared:
    work: ColumnWork
    workload: Workload | None  # with no machine yet; None where no cell can run
    stopped: dict[str, CellError]  # by target


def prepare_column(
    exporter: Exporter,
    settings: Settings,
    model: Described,
    batch_size: int | None,
    targets: list[ResolvedTarget],
    *,
    checked: bool = True,
    profiled: bool = False,
    input_seed: int | None = None,
) -> Prepared:
    """What goes wrong costs only the cells that needed it. With `checked`, it has a reference."""
    exporter = exporter.reading(model.sources)
    work = ColumnWork(
        model=model.label,
        batch_size=batch_size,
        settings=settings,
        seed=input_seed or settings.seed,
        groups=[],
        cells=[],
        profiled=profiled,
        sources=model.sources,
        training=model.description.training,
        generates=bool(model.spec.generate),
        unchecked=None if checked else "there is no reference",
    )
    try:
        _check_batch(model, batch_size)
        _check_memory(model, batch_size)
        work.groups, origins = _make_inputs(exporter, model, work, checked)
    except CellError as error:
        return Prepared(work, None, {each.target.label: error for each in targets})
    artifacts, stopped = Artifacts(exporter, model, settings.seed), {}
    with _reference(exporter, artifacts, model, work, checked) as await_reference:
        for each in targets:
            try:
                half = operators.in_half_precision(exporter, model, each, work)
                work.cells.append(half or _cell(artifacts, model, each, batch_size))
            except CellError as error:
                stopped[each.target.label] = error
        if not work.cells:
            return Prepared(work, None, stopped)
        try:
            reference = await_reference()
        except (ExternalError, InvalidError) as error:
            return Prepared(work, None, {each.target.label: error for each in targets} | stopped)
    if work.scoring and model.data and any(cell.artifact.calibrated for cell in work.cells):
        work.scoring.split = model.data.dataset.scored_if_calibrated.within(model.data.folder)
    return Prepared(work, _workload(model, work, origins, reference), stopped)


def _check_batch(model: Described, batch_size: int | None) -> None:
    own = model.shapes.own_batch
    if own is None or own == batch_size:
        return
    remedy = None
    if first := next((each for each in model.shapes.inputs if each.axes), None):
        shape = ", ".join(map(str, [BATCH, *first.axes[1:]]))
        remedy = f"try `inputs: {{{first.declared.name}: {{shape: [{shape}]}}}}`"
    raise UnsupportedError(f"the model's batch size is fixed at {own}", remedy=remedy)


def _check_memory(model: Described, batch_size: int | None) -> None:
    needed = sum(
        math.prod(each.shape(dims))
        * (_ITEM_BYTES.get(each.declared.dtype) or np.dtype(each.declared.dtype).itemsize)
        for each in model.shapes.inputs
        for dims in model.shapes.dims(batch_size)
    )
    if needed > (free := available_memory()) * _SHARE_OF_MEMORY:
        reason = f"the inputs alone need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free"
        raise CellError(
            reason, status="out_of_memory", phase="inputs", remedy="use a smaller batch"
        )


def _make_inputs(
    exporter: Exporter, model: Described, work: ColumnWork, checked: bool
) -> tuple[list[Group], dict[str, str]]:
    groups, origins, shapes = [], dict[str, str](), model.shapes
    for dims, (own, weight) in zip(shapes.dims(work.batch_size), shapes.groups, strict=True):
        task = MakeInputs(
            inputs=shapes.inputs, dims=dims, seed=work.seed, checked=checked and not work.generates
        )
        made, folder = exporter.cached(task, MadeInputs, f"making inputs for {work.title}")
        for batch in (made.timed, *made.others):
            batch.inputs = [each.within(folder) for each in batch.inputs]
        info = GroupInfo(dims=own, weight=weight, items=dims[BATCH])
        groups.append(Group(**dict(made.timed), info=info, others=made.others))
        origins = made.origins | origins
    if work.profiled:  # an operator's cost is that of one shape: the commonest
        groups = [max(groups, key=lambda group: group.info.weight)]
    return groups, origins


def _cell(
    artifacts: Artifacts, model: Described, cell: ResolvedTarget, size: int | None
) -> CellWork:
    return CellWork(
        **dict(cell),
        artifact=artifacts.for_cell(cell, size),
        own_precision=model.description.precision != "fp32",
        tolerance=model.spec.tolerance,
    )


@contextmanager
def _reference(
    exporter: Exporter, artifacts: Artifacts, model: Described, work: ColumnWork, checked: bool
) -> Iterator[Callable[[], str | None]]:
    """Gives the function that returns the reference's name. It may be computed during an export."""
    compute = partial(_add_reference, exporter, artifacts, model, work)
    size = model.description.size_bytes
    roomy = size is not None and size * _COPIES_AT_ONCE < available_memory()
    if not (checked and roomy and model.spec.format == MODULE):
        yield compute if checked else lambda: None
        return
    with suppress(CellError):  # its weights first, which both need
        artifacts.in_format(MODULE, work.batch_size)
    with in_background(compute) as result:
        yield result


def _add_reference(
    exporter: Exporter, artifacts: Artifacts, model: Described, work: ColumnWork
) -> str | None:
    try:
        original = artifacts.in_format(model.spec.format, work.batch_size)
        return add_reference(exporter, original, work, model)
    except (ExternalError, InvalidError):
        raise  # no cell is measured until the disk, or the data, is mended
    except CellError as error:
        work.scoring = None
        work.unchecked = f"the reference could not be computed ({error.status}: {error})"
        return None


def _workload(
    model: Described,
    work: ColumnWork,
    origins: dict[str, str],
    reference: str | None,
) -> Workload:
    fixed = {BATCH: work.batch_size} if work.batch_size else {}
    inputs = [
        InputInfo(
            name=each.declared.name,
            dtype=tensor.dtype,
            shape=[fixed.get(axis, axis) if isinstance(axis, str) else axis for axis in each.axes],
            origin=origins[each.declared.name],
        )
        for each, tensor in zip(model.shapes.inputs, work.groups[0].inputs, strict=True)
    ]
    by_row = [each for each in model.shapes.inputs if each.declared.row_axis is not None]
    by_row = [] if work.scoring else by_row  # its quality tells of all rows
    notes = model.description.notes + model.shapes.notes
    if model.data:
        notes += model.data.dataset.notes
        notes = _notes_on(work.scoring) + notes if model.data.scored else notes
    described = {"weights", "random_weights", "precision", "size_bytes", "commit"}
    return Workload(
        machine="",
        model=work.model,
        batch_size=work.batch_size,
        identity=model.identity,
        source=model.spec.source,
        inputs=inputs,
        groups=[group.info for group in work.groups],
        reference=reference,
        supplied_rows=max((each.declared.supplied for each in by_row), default=None),
        has_data=bool(model.data and model.data.scored),
        notes=notes,
        warnings=[
            CellWarning(code="guessed_axis", message=message, remedy=remedy)
            for message, remedy in guessed_axes(model.shapes)
        ],
        **model.description.model_dump(include=described),
        **operators.costs(model, work),
    )


def _notes_on(scoring: Scoring | None) -> list[str]:
    """With None, the data could not be scored."""
    if scoring is None:
        return ["quality was not measured; give `data` labels, or a `metric` of your own"]
    if labels_fit(scoring.scores(scoring.expected[: len(scoring.split.parts)])):
        return scoring.split.notes
    return [LABELS_MISFIT, *scoring.split.notes]
