"""Read every model before anything is exported or timed, so that bad input costs nothing."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import __version__
from harness.digests import digest
from harness.errors import BadInputError
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.shapes import ShapeError, Shapes, resolve_shapes
from harness.orchestrator.preparing.dataset import ModelData, own_pictures, read_data
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.identity import FIRST_RELEASE, identity_of
from harness.registry import formats
from harness.sources.operators.facts import fed_part
from harness.system.stamps import Stamps, stamps_of
from harness.system.stopped import InvalidModelError, StoppedError
from harness.tasks import Describe, Description, ReadData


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

    @property
    def label(self) -> str:
        return self.spec.label


def describe_models(matrix: Matrix, exporter: Exporter) -> dict[str, Described | StoppedError]:
    """By label. A model whose every cell is skipped is not read."""
    wanted = {
        model.label: model
        for model, size, target in matrix.cells()
        if not (matrix.batch_sizes_of(model) and matrix.why_skipped(model.label, size, target))
    }
    found: dict[str, Described | StoppedError] = {}
    problems: list[str] = []
    for label, model in wanted.items():
        try:
            found[label] = describe_model(matrix, model, exporter)
        except BadInputError as error:
            problems += error.problems
        except StoppedError as error:
            found[label] = error
    if problems:
        raise BadInputError(*dict.fromkeys(problems))
    return found


def describe_model(
    matrix: Matrix, model: ModelSpec, exporter: Exporter, release: str = __version__
) -> Described:
    """For a stored cell, `release` is the one that measured it, and reads it as it did then."""
    locate = partial(matrix.locate, "models", model.label)
    try:
        return _describe(matrix, model, exporter, release)
    except InvalidModelError as error:
        raise BadInputError(locate(error.key or [model.source], str(error))) from None
    except ShapeError as error:
        raise BadInputError(*(locate(*problem) for problem in error.problems)) from None


def batch_sizes(matrix: Matrix, model: ModelSpec, found: object) -> list[int | None]:
    """Where the matrix names none, a model with a fixed batch is measured at that."""
    own = found.shapes.own_batch if isinstance(found, Described) else None
    if model.op and own and not model.batch_sizes:
        return [own]
    return matrix.batch_sizes_of(model) or [own or 1]


def _describe(matrix: Matrix, given: ModelSpec, exporter: Exporter, release: str) -> Described:
    # In the first release, `images` never went through a model's own preprocessor.
    model = given if release == FIRST_RELEASE else own_pictures(given) or given
    smallest = min(size or 1 for size in matrix.batch_sizes_of(model) or [1])
    stage, started, seed = f"reading {model.label}", time.time_ns(), matrix.settings.seed
    # Only these depend on nothing but the matrix: a file or a factory may read other files.
    if model.torchvision or model.op:
        unused = dict.fromkeys(("name", "batch_sizes", "tolerance", "data"))
        task = Describe(model=model.model_copy(update=unused), seed=seed, batch_size=1)
        description, folder = exporter.cached(task, Description, stage)
    else:
        task = Describe(model=model, seed=seed, batch_size=smallest)
        description, folder = exporter.fresh(
            task, Description, stage, formats()[model.format].describe_packages
        )
    # An operator's file is ours, and so is a download, which never changes.
    files = [] if model.op or description.commit else [folder / each for each in description.files]
    files += [path for spec in model.inputs.values() for path in (spec.file, spec.images) if path]
    files += [model.data.metric[0]] if model.data and model.data.metric else []
    sources, data = stamps_of(files, started), None
    if model.data:
        calibrate = any(target.precision == "int8" for target in matrix.targets)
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
    identity = identity_of(exporter.reading(sources), description, shapes, seed)
    identity = digest([identity, data.dataset.identity]) if data else identity
    return Described(model, description, shapes, folder, smallest, identity, sources, data)
