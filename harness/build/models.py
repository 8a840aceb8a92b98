"""Read every model before anything is exported or timed, so that bad input costs nothing."""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import __version__
from harness.build.exporter import Exporter
from harness.build.operator_facts import fed_part
from harness.build.requests import CheckData, CheckedData, Dataset, Describe, Description, ReadData
from harness.digests import by_content, digest, file_digest
from harness.errors import BadInputError
from harness.matrix import limits
from harness.matrix.axes import BATCH, DeclaredInput, StoredRows
from harness.matrix.matrix import Matrix
from harness.matrix.models import DataSpec, InputSpec, ModelSpec, ShapeGroup
from harness.matrix.shapes import ShapeError, Shapes, resolve_shapes
from harness.protocol.engine import WAVEFORM
from harness.protocol.failures import CellError, InvalidError
from harness.protocol.format import MODULE
from harness.registry import formats
from harness.system.cache import folder_digests
from harness.system.stamps import Stamps, stamps_of
from harness.tensors import Part

_CHECKED_ROWS = 16  # of each timed shape, by their outputs' error; scoring covers the rest
_BUILT_IN_SCORED, _BUILT_IN_GUIDING, _BUILT_IN_TOKENS = 32, 8, 32
_OF_THE_FILE = ("files", "recipe", "content", "precision", "weights", "size_bytes", "weight_count")
FIRST_RELEASE = "0.1.0"


@dataclass(frozen=True)
class ModelData:
    dataset: Dataset
    folder: Path  # of its files
    scored: bool
    built_in: bool = False  # it is ours, since the user gave none, and nothing of it is timed
    only_fitted: bool = False  # its task is settled on the reference's outputs, and none is scored


@dataclass(frozen=True)
class Described:
    spec: ModelSpec
    description: Description
    shapes: Shapes
    folder: Path  # where the description's relative paths lead
    smallest_batch: int
    identity: str  # of its workloads
    sources: Stamps  # the user's files that all this was read from
    data: ModelData | None
    parts: dict[str, str]  # of its identity, by how a message names them
    original: "Described | None" = None  # the model that its `reference` names

    @property
    def label(self) -> str:
        return self.spec.label


Models = dict[str, Described | CellError]  # by label


def describe_models(matrix: Matrix, exporter: Exporter) -> Models:
    """Read every model that has at least one cell that is not skipped."""
    wanted = {
        model.label: model
        for model, size, target in matrix.cells()
        if not (matrix.batch_sizes_of(model) and matrix.why_skipped(model.label, size, target))
    }
    models: Models = {}
    problems: list[str] = []
    for label, model in wanted.items():
        try:
            models[label] = describe_model(matrix, model, exporter)
        except BadInputError as error:
            problems += error.problems
        except CellError as error:
            models[label] = error
    if problems:
        raise BadInputError(*dict.fromkeys(problems))
    return models


def describe_model(
    matrix: Matrix, model: ModelSpec, exporter: Exporter, release: str = __version__
) -> Described:
    """Read a model. For a stored cell, read it as the `release` that measured it did."""
    locate = partial(matrix.locate, "models", model.label)
    try:
        if model.reference:
            return _describe_with_original(matrix, model, exporter, release)
        return _describe(matrix, model, exporter, release)
    except InvalidError as error:
        raise BadInputError(locate(error.key or [model.source], str(error))) from None
    except ShapeError as error:
        raise BadInputError(*(locate(*problem) for problem in error.problems)) from None


def batch_sizes(matrix: Matrix, model: ModelSpec, found: object) -> list[int | None]:
    """List a model's batch sizes. If the matrix names none, use its fixed batch size, or 1."""
    fixed_batch = found.shapes.own_batch if isinstance(found, Described) else None
    if model.op and fixed_batch and not model.batch_sizes:
        return [fixed_batch]
    return matrix.batch_sizes_of(model) or [fixed_batch or 1]


def _describe_with_original(
    matrix: Matrix, model: ModelSpec, exporter: Exporter, release: str
) -> Described:
    """Describe a file that gets the prompts of its original, and is judged against that."""
    file = _describe(matrix, model.replace(data=None), exporter, release)
    try:
        original = _describe(matrix, model.as_original(), exporter, release)
    except InvalidError as error:
        key = ("reference",) if error.key[:1] == ("huggingface",) else error.key
        raise InvalidError(str(error), *key) from None
    ours, theirs = (side.description.inputs[0].index_bound for side in (file, original))
    if ours != theirs:
        problem = f"it has a vocabulary of {theirs or 0:,} tokens, and the file one of {ours:,}"
        raise InvalidError(f"{problem}, so the file was not made from it", "reference")
    own = {name: getattr(file.description, name) for name in _OF_THE_FILE}
    notes = [*file.description.notes, *original.description.notes]
    return replace(
        original,
        spec=model,
        description=original.description.replace(**own, notes=notes),
        identity=digest([file.description.identity, original.identity]),
        parts=original.parts | {"the file of": file.description.identity},
        sources=file.sources | original.sources,
        original=original,
    )


def _describe(matrix: Matrix, given: ModelSpec, exporter: Exporter, release: str) -> Described:
    given = given.without_chat() if release.startswith("0.2.") else given
    # In the first release, `images` never went through a model's own preprocessor.
    model = given if release == FIRST_RELEASE else own_pictures(given) or given
    smallest = min(size or 1 for size in matrix.batch_sizes_of(model) or [1])
    stage, started, seed = f"reading {model.label}", time.time_ns(), matrix.settings.seed
    if model.data and model is given:
        given = model = _with_checked_data(model, exporter)
    # Only these depend on nothing but the matrix: a file or a factory may read other files.
    if model.torchvision or model.op:
        unused = dict.fromkeys(("name", "batch_sizes", "tolerance", "data", "task"))
        task = Describe(model=model.replace(**unused), seed=seed, batch_size=1)
        description, folder = exporter.cached(task, Description, stage)
    else:
        task = Describe(model=model, seed=seed, batch_size=smallest)
        description, folder = exporter.fresh(
            task, Description, stage, formats()[model.format].describe_packages
        )
    # An operator's file is ours, and so is a download, which never changes.
    files = [] if model.op or description.commit else [folder / file for file in description.files]
    files += [path for spec in model.inputs.values() for path in (spec.file, spec.images) if path]
    files += [model.data.metric[0]] if model.data and model.data.metric else []
    sources, data = stamps_of(files, started), None
    if model.data:
        calibrate = any(target.precision == "int8" for target in matrix.targets)
        calibrate &= not model.workload.uses_decoder
        reading = ReadData(
            model=model,
            description=description,
            calibrate=calibrate,
            as_in_0_2=release.startswith("0.2."),
            scored=model is given,
        )
        data, shapes = read_data(exporter, reading)
        sources |= stamps_of(data.dataset.metric_files, started)
    else:
        fed = fed_part(model, description.inputs) if model.op else model
        shapes = resolve_shapes(fed, description.inputs)
    identity = identity_of(files_read := exporter.reading(sources), description, shapes, seed)
    inputs = identity_of(files_read, description.replace(identity=""), shapes, seed)
    parts = {"the model": description.identity}
    parts |= (
        {"the data of": digest([inputs, data.dataset.identity])}
        if data
        else {"the inputs of": inputs}
    )
    identity = digest([identity, data.dataset.identity]) if data else identity
    if description.samples and not release.startswith("0.2."):
        data = _built_in_data(exporter, model, description, folder / description.samples)
    return Described(model, description, shapes, folder, smallest, identity, sources, data, parts)


def _built_in_data(
    exporter: Exporter, model: ModelSpec, description: Description, file: Path
) -> ModelData:
    samples = DataSpec(file=file, samples=_BUILT_IN_SCORED, held_back=_BUILT_IN_GUIDING, guide=True)
    any_length = [declared.replace(shape=[BATCH, None]) for declared in description.inputs]
    task = ReadData(
        model=model.with_data(samples),
        description=description.replace(inputs=any_length),
        calibrate=False,
    )
    dataset, folder = exporter.fresh(task, Dataset, f"preparing prompts for {model.label}")
    assert dataset.task
    settings = dataset.task.settings | {"new_tokens": _BUILT_IN_TOKENS}
    dataset.task = dataset.task.replace(settings=settings)
    return ModelData(dataset, folder, scored=True, built_in=True)


def _with_checked_data(model: ModelSpec, exporter: Exporter) -> ModelSpec:
    """Check the data before the model is loaded. An array for all samples becomes a `value`."""
    assert model.data
    request = CheckData(data=model.data, model_task=model.task)
    checked, _ = exporter.fresh(request, CheckedData, f"checking the data of {model.label}")
    constants = {
        name: model.inputs.get(name, InputSpec()).replace(value=value)
        for name, value in checked.constants.items()
    }
    return model.replace(inputs=model.inputs | constants) if constants else model


def own_pictures(model: ModelSpec) -> ModelSpec | None:
    """Turn `images` with no `mean` or `scale` into `data`, to use the model's preprocessor."""
    if len(model.inputs) != 1 or not (model.torchvision or model.timm or model.huggingface):
        return None
    [(name, spec)] = model.inputs.items()
    sized = not model.data_shapes and not any(isinstance(a, str) for a in (spec.shape or [])[1:])
    if not spec.images or spec.mean or spec.scale or model.format != MODULE or not sized:
        return None
    data = DataSpec(file=spec.images, samples=limits.CHECKED_ROWS)
    return model.replace(data=data, inputs={name: InputSpec(shape=spec.shape)})


def read_data(exporter: Exporter, task: ReadData) -> tuple[ModelData, Shapes]:
    model, description = task.model, task.description
    dataset, folder = exporter.fresh(task, Dataset, f"preprocessing the data of {model.label}")
    first = dataset.groups[0][0]
    same = {n: size for n, size in first.items() if all(g[n] == size for g, _ in dataset.groups)}
    groups = [
        ShapeGroup.model_validate({"weight": weight} | {n: dims[n] for n in dims if n not in same})
        for dims, weight in dataset.groups
    ]
    shapes = {
        name: [same.get(axis, axis) if isinstance(axis, str) else axis for axis in axes]
        for name, axes in dataset.shapes.items()
    }
    sized = model.replace(
        inputs=model.inputs | {name: InputSpec(shape=shape) for name, shape in shapes.items()},
        dims={},
        data_shapes=groups if groups[1:] else None,
    )
    data = ModelData(dataset, folder, task.scored)
    inputs = [
        _supplied(model_input, data, shapes[model_input.name], description)
        if model_input.name in shapes
        else model_input
        for model_input in description.inputs
    ]
    return data, resolve_shapes(sized, inputs)


def _supplied(
    declared: DeclaredInput, data: ModelData, shape: list[int | str], description: Description
) -> DeclaredInput:
    def stored(part: Part) -> StoredRows:
        tensor = next(tensor for tensor in part.inputs if tensor.name == declared.name)
        return StoredRows(dims=part.dims, shape=tensor.shape, file=data.folder / tensor.file)

    dataset = data.dataset
    # A timed shape may occur only among the samples that are held back.
    every = [*dataset.scored_if_calibrated.parts, *dataset.calibration]
    every += [*dataset.scored.parts, *dataset.guiding.parts]
    timed = [next(part for part in every if part.dims == dims) for dims, _ in dataset.groups]
    return declared.replace(
        shape=shape if description.recipe else declared.shape,
        origin=dataset.origin,
        row_axis=0,
        supplied=dataset.scored.rows,
        rows=list(range(_CHECKED_ROWS if data.scored else limits.CHECKED_ROWS)),
        timed=list(map(stored, timed)),
        calibration=list(map(stored, dataset.calibration)),
    )


def identity_of(exporter: Exporter, description: Description, shapes: Shapes, seed: int) -> str:
    """Digest a model and its inputs. Unchanged inputs give the first release's digest."""
    own = [item for item in shapes.inputs if item.declared.name != WAVEFORM or not description.plan]
    inputs = [model_input.model_dump(exclude={"declared"}) for model_input in own]
    for item, entry in zip(own, inputs, strict=True):
        entry["spec"]["images"] = item.declared.images_digest  # a stray file is no change
        if item.declared.length is not None and not item.spec.has_values:
            entry["length"] = item.declared.length
    recipe = [description.identity, exporter.by_content(inputs), shapes.groups, seed]
    return digest(recipe + ([description.plan] if description.plan else []))


def first_release_identity(
    model: ModelSpec, description: Description, shapes: Shapes, seed: int
) -> str:
    """Compute the first release's digest: all image files, each size once, no factory data."""
    inputs = [model_input.model_dump(exclude={"declared"}) for model_input in shapes.inputs]
    groups = shapes.groups
    if not model.data_shapes:
        groups = [(dims, 1.0) for dims, _ in groups]
    model_identity = description.code_identity or description.identity
    return digest([model_identity, by_content(inputs, _whole), groups, seed])


def _whole(path: Path) -> object:
    return folder_digests(path) if path.is_dir() else file_digest(path)
