"""Prepare a column: its inputs, its reference, and the model in the form each cell needs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from harness.build import operators
from harness.build.artifacts import Artifacts
from harness.build.cells import Answering, Group, PlannedCell, PreparedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import Described
from harness.build.reference import add_reference
from harness.build.requests import Dataset, MadeInputs, MakeInputs
from harness.matrix.axes import BATCH
from harness.matrix.settings import Settings
from harness.matrix.shapes import guessed_axes
from harness.protocol.failures import CellError, ExternalError, InvalidError, UnsupportedError
from harness.protocol.format import MODULE
from harness.quality.verdict import LABELS_MISFIT, labels_fit
from harness.registry import formats
from harness.results.records import CellKey, CellWarning, GroupInfo, InputInfo, WorkloadRecord
from harness.system.hardware.machine import available_memory
from harness.system.processes.background import in_background
from harness.tensors import as_bytes

_ITEM_BYTES = {"bfloat16": 2, "string": 64}
_BUILT_IN = "with no `data`, quality is scored on the reference's answers to {} built-in prompts"
_SHARE_OF_MEMORY = 0.5  # a runtime needs at least as much again as the inputs
_COPIES_AT_ONCE = 16  # of its weights, while a model is exported and run at the same time


def prepare_column(
    exporter: Exporter,
    settings: Settings,
    model: Described,
    cells: list[PlannedCell],
    checked: bool = True,
    seed: int | None = None,
) -> tuple[PreparedColumn, dict[CellKey, CellError]]:
    """Return the column, and why each cell that it lacks could not be prepared.

    With `checked`, it has a reference. `seed` is that of its inputs, if not the settings' own.
    """
    exporter, key = exporter.reading(model.sources), cells[0].key
    column = PreparedColumn(
        machine=key.machine,
        model=key.model,
        batch_size=key.batch_size,
        settings=settings,
        seed=seed or settings.seed,
        workload_name=model.spec.workload.name,
        plan=model.description.plan,
        model_precision=model.description.precision,
        model_files=[model.folder / file for file in model.description.files],
        answering=_answering(model),
        sources=model.sources,
        training=model.description.training,
        unchecked=None if checked else "there is no reference",
    )
    errors: dict[CellKey, CellError] = {}
    try:
        _check_batch(model, key.batch_size)
        _check_memory(model, key.batch_size)
        column.groups, origins = _make_inputs(exporter, model, column, checked)
        artifacts = Artifacts(exporter, model, settings.seed)
        with _reference(exporter, artifacts, model, column, checked) as await_reference:
            for cell in cells:
                try:
                    column.cells.append(_prepare_cell(exporter, artifacts, model, cell, column))
                except CellError as error:
                    errors[cell.key] = error
            if not column.cells:
                return column, errors
            reference = await_reference()
    except CellError as error:
        return column.replace(cells=[]), {cell.key: error for cell in cells} | errors
    if column.scoring and model.data and any(cell.artifact.calibrated for cell in column.cells):
        column.scoring.split = model.data.dataset.scored_if_calibrated.within(model.data.folder)
    try:
        column.record = _record(model, column, origins, reference)
    except CellError as error:  # the labels do not fit the reference's answers
        return column.replace(cells=[]), {cell.key: error for cell in cells} | errors
    return column, errors


def _answering(model: Described) -> Answering:
    data, inputs = model.data, model.spec.inputs
    constants = {name: spec.value for name, spec in inputs.items() if spec.value is not None}
    preprocessing, home = model.description.preprocessing, model.folder
    axes = {i.declared.name: i.axes for i in model.shapes.inputs}
    if data and not model.spec.workload.uses_decoder:
        preprocessing, home, axes = data.dataset.preprocessing, data.folder, data.dataset.shapes
    else:
        axes = {n: shape for n, shape in axes.items() if n not in constants or BATCH in shape}
    folder = home / "preprocessor"
    files = sorted(file for file in folder.rglob("*") if file.is_file()) if preprocessing else []
    return Answering(
        preprocessing=preprocessing,
        files=[as_bytes(f).replace(name=f.relative_to(folder).as_posix()) for f in files],
        own_tokenizer=model.description.own_tokenizer,
        task=data and data.dataset.task,
        axes=axes,
        constants=constants,
        any_batch=not model.shapes.own_batch,
        requests=data and data.dataset.requests and data.dataset.requests.within(data.folder),
        source_files=model.spec.files or [],
    )


def _check_batch(model: Described, batch_size: int | None) -> None:
    fixed_batch = model.shapes.own_batch
    if fixed_batch is None or fixed_batch == batch_size:
        return
    remedy = None
    if first := next(
        (model_input for model_input in model.shapes.inputs if model_input.axes), None
    ):
        shape = ", ".join(map(str, [BATCH, *first.axes[1:]]))
        remedy = f"try `inputs: {{{first.declared.name}: {{shape: [{shape}]}}}}`"
    raise UnsupportedError(f"the model's batch size is fixed at {fixed_batch}", remedy=remedy)


def _check_memory(model: Described, batch_size: int | None) -> None:
    needed = sum(
        math.prod(model_input.shape(dims))
        * (
            _ITEM_BYTES.get(model_input.declared.dtype)
            or np.dtype(model_input.declared.dtype).itemsize
        )
        for model_input in model.shapes.inputs
        for dims in model.shapes.dims(batch_size)
    )
    if needed > (free := available_memory()) * _SHARE_OF_MEMORY:
        reason = f"the inputs alone need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free"
        raise CellError(
            reason, status="out_of_memory", phase="inputs", remedy="use a smaller batch"
        )


def _make_inputs(
    exporter: Exporter, model: Described, column: PreparedColumn, checked: bool
) -> tuple[list[Group], dict[str, str]]:
    groups, origins, shapes = [], dict[str, str](), model.shapes
    for dims, (sizes, weight) in zip(shapes.dims(column.batch_size), shapes.groups, strict=True):
        task = MakeInputs(
            inputs=shapes.inputs,
            dims=dims,
            seed=column.seed,
            checked=checked and not column.workload.uses_decoder,
        )
        answer, folder = exporter.cached(task, MadeInputs, f"making inputs for {column.title}")
        for batch in (answer.timed, *answer.others):
            batch.inputs = [tensor.within(folder) for tensor in batch.inputs]
        info = GroupInfo(dims=sizes, weight=weight, items=dims[BATCH])
        groups.append(Group(**dict(answer.timed), info=info, others=answer.others))
        origins = answer.origins | origins
    return groups, origins


def _prepare_cell(
    exporter: Exporter,
    artifacts: Artifacts,
    model: Described,
    cell: PlannedCell,
    column: PreparedColumn,
) -> PreparedCell:
    in_half = operators.in_half_precision(exporter, artifacts, model, cell, column.groups)
    artifact, inputs = in_half or (artifacts.for_cell(cell), None)
    return PreparedCell(
        **dict(cell), artifact=artifact, inputs=inputs, tolerance=model.spec.tolerance
    )


@contextmanager
def _reference(
    exporter: Exporter,
    artifacts: Artifacts,
    model: Described,
    column: PreparedColumn,
    checked: bool,
) -> Iterator[Callable[[], str | None]]:
    """Yield a function that returns the reference's name, so that exports can overlap it."""
    compute = partial(_add_reference, exporter, artifacts, model, column)
    size = model.description.size_bytes
    roomy = size is not None and size * _COPIES_AT_ONCE < available_memory()
    if not (checked and roomy and model.spec.format == MODULE):
        yield compute if checked else lambda: None
        return
    with suppress(CellError):  # its weights first, which both need
        artifacts.in_format(MODULE, column.batch_size)
    with in_background(compute) as result:
        yield result


def _add_reference(
    exporter: Exporter, artifacts: Artifacts, model: Described, column: PreparedColumn
) -> str | None:
    if model.original:  # `tune` may have chosen other samples for it
        model = replace(model.original, data=model.data)
        artifacts = Artifacts(exporter, model, column.settings.seed)
    if not formats()[model.spec.format].references:
        column.unchecked = "there is nothing to compare it with; name its original as `reference`"
        return None
    try:
        original = artifacts.in_format(model.spec.format, column.batch_size)
        return add_reference(exporter, original, column, model)
    except (ExternalError, InvalidError):
        raise  # no cell is measured until the disk, or the data, is mended
    except CellError as error:
        column.scoring = None
        column.unchecked = f"the reference could not be computed ({error.status}: {error})"
        return None


def _record(
    model: Described,
    column: PreparedColumn,
    origins: dict[str, str],
    reference: str | None,
) -> WorkloadRecord:
    fixed = {BATCH: column.batch_size} if column.batch_size else {}
    inputs = [
        InputInfo(
            name=model_input.declared.name,
            dtype=tensor.dtype,
            shape=[
                fixed.get(axis, axis) if isinstance(axis, str) else axis
                for axis in model_input.axes
            ],
            origin=origins[model_input.declared.name],
        )
        for model_input, tensor in zip(model.shapes.inputs, column.groups[0].inputs, strict=True)
    ]
    by_row = [
        model_input
        for model_input in model.shapes.inputs
        if model_input.declared.row_axis is not None
    ]
    by_row = [] if column.scoring else by_row  # its quality tells of all rows
    notes = model.description.notes + model.shapes.notes
    if model.data and model.data.built_in:
        notes += [_BUILT_IN.format(column.scoring.split.rows)] if column.scoring else []
    elif model.data:
        notes += model.data.dataset.notes
        notes = _notes_on(model.data.dataset, column) + notes if model.data.scored else notes
    described = {"weights", "random_weights", "size_bytes", "commit"}
    return WorkloadRecord(
        machine=column.machine,
        model=column.model,
        batch_size=column.batch_size,
        identity=model.identity,
        source=model.spec.source,
        inputs=inputs,
        groups=[group.info for group in column.groups],
        reference=reference,
        precision=(model.original or model).description.precision,
        supplied_rows=max((model_input.declared.supplied for model_input in by_row), default=None),
        task=column.task,
        has_data=bool(model.data and model.data.scored),
        notes=notes,
        warnings=[
            CellWarning(code="guessed_axis", message=message, remedy=remedy)
            for message, remedy in guessed_axes(model.shapes)
        ]
        + column.workload.warnings(column.plan, column.groups),
        **model.description.model_dump(include=described),
        **operators.costs(model, column),
    )


def _notes_on(dataset: Dataset, column: PreparedColumn) -> list[str]:
    """Say in one line what was understood of the model and its data, and then what is amiss."""
    scoring, task = column.scoring, column.task or dataset.task
    if task and task.name != "unknown":
        understood = f"the task is {task.name} ({task.origin})"
    else:
        understood = (
            "the task is unknown, so a deployment gives the raw outputs (`task` or --task sets it)"
        )
    understood += f"; {dataset.summary}"
    if scoring is None or scoring.expected is None:
        return [
            understood,
            "quality was not measured; give `data` labels, or a `metric` of your own",
        ]
    fit = not scoring.split.labelled or labels_fit(scoring.scores(scoring.expected))
    misfit = [] if fit else [LABELS_MISFIT]
    return [f"{understood}; {scoring.split.usage}", *misfit, *scoring.split.notes]
