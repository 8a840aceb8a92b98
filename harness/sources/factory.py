"""A function or a class in the user's own Python file."""

from pathlib import Path

from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.weights import checked_state
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError
from harness.protocol.job import Recipe
from harness.tasks import Describe, Description


def describe(task: Describe, out: Path) -> Description:
    return describe_module(task, _find(task.model))


def _find(model: ModelSpec) -> FoundModule:
    assert model.python
    path, function = model.python
    if isinstance(model.weights, Path):
        checked_state(model.weights)
    elif model.weights:
        raise InvalidError("a factory makes its own weights, or takes them from a file", "weights")
    return FoundModule(
        Recipe("python", function, path=str(path)), "the factory's own", files=[path]
    )
