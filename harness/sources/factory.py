"""A function or a class in the user's own Python file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import scratch
from harness.build.requests import Describe, Description
from harness.data.arrays import unpack
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.weights import checked_state
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError
from harness.protocol.job import Recipe


def describe(task: Describe, out: Path) -> Description:
    model = task.model
    assert model.python
    path, function = model.python
    if isinstance(model.weights, Path):
        checked_state(model.weights)
    elif model.weights:
        raise InvalidError("a factory makes its own weights, or takes them from a file", "weights")
    recipe = Recipe("python", function, model.args or None, str(path))
    source = FoundModule(recipe, "the factory's own", _inputs_of_data(model), [path])
    return describe_module(task, source)


def _inputs_of_data(model: ModelSpec) -> list[DeclaredInput]:
    """Infer the inputs from the model's .npz data, if the matrix declares none."""
    if model.inputs or not model.data:
        return []
    with TemporaryDirectory(prefix=scratch.prefix("task"), ignore_cleanup_errors=True) as folder:
        arrays, label = unpack(model.data, Path(folder))
        return [
            DeclaredInput(
                name=name,
                dtype="float32" if array.dtype.kind == "f" else array.dtype.name,
                shape=["batch", *array.shape[1:]],
            )
            for name, array in arrays.items()
            if name != label
        ]
