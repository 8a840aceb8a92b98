"""Give a model the inputs, and the shapes, of its `data`."""

from dataclasses import dataclass
from pathlib import Path

from harness.matrix import limits
from harness.matrix.data import DataSpec
from harness.matrix.inputs import DeclaredInput, StoredRows
from harness.matrix.models import InputSpec, ModelSpec, ShapeGroup
from harness.matrix.shapes import Shapes, resolve_shapes
from harness.orchestrator.preparing.exporter import Exporter
from harness.protocol.format import MODULE
from harness.tasks import Dataset, Description, ReadData
from harness.tensors import Part

_CHECKED_ROWS = 16  # of each timed shape, by their outputs' error; scoring covers the rest


@dataclass(frozen=True)
class ModelData:
    dataset: Dataset
    folder: Path  # of its files
    scored: bool


def own_pictures(model: ModelSpec) -> ModelSpec | None:
    """`images` with no `mean` and `scale`, as `data` for a model that has its own preprocessor."""
    if len(model.inputs) != 1 or not (model.torchvision or model.timm or model.huggingface):
        return None
    [(name, spec)] = model.inputs.items()
    sized = not model.data_shapes and not any(isinstance(a, str) for a in (spec.shape or [])[1:])
    if not spec.images or spec.mean or spec.scale or model.format != MODULE or not sized:
        return None
    data = DataSpec(file=spec.images, samples=limits.CHECKED_ROWS)
    return model.model_copy(update={"data": data, "inputs": {name: InputSpec(shape=spec.shape)}})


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
    sized = model.model_copy(
        update={
            "inputs": {name: InputSpec(shape=shape) for name, shape in shapes.items()},
            "dims": {},
            "data_shapes": groups if groups[1:] else None,
        }
    )
    data = ModelData(dataset, folder, task.scored)
    inputs = [_supplied(each, data, shapes[each.name], description) for each in description.inputs]
    return data, resolve_shapes(sized, inputs)


def _supplied(
    declared: DeclaredInput, data: ModelData, shape: list[int | str], description: Description
) -> DeclaredInput:
    def stored(part: Part) -> StoredRows:
        tensor = next(each for each in part.inputs if each.name == declared.name)
        return StoredRows(dims=part.dims, shape=tensor.shape, file=data.folder / tensor.file)

    dataset = data.dataset
    # A timed shape may occur only among the samples that are held back.
    every = [*dataset.scored_if_calibrated.parts, *dataset.calibration]
    every += [*dataset.scored.parts, *dataset.guiding.parts]
    timed = [next(part for part in every if part.dims == dims) for dims, _ in dataset.groups]
    return declared.model_copy(
        update={
            "shape": shape if description.recipe else declared.shape,
            "origin": dataset.origin,
            "row_axis": 0,
            "supplied": dataset.scored.rows,
            "rows": list(range(_CHECKED_ROWS if data.scored else limits.CHECKED_ROWS)),
            "timed": list(map(stored, timed)),
            "calibration": list(map(stored, dataset.calibration)),
        }
    )
