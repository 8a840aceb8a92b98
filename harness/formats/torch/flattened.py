"""Adapt a PyTorch module to exporters, and record the top-k and sort calls that it makes."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.build.requests import FindRankings
from harness.formats.torch import modules
from harness.formats.torch.state import State
from harness.protocol.containers import leaves
from harness.protocol.failures import CellError, UnsupportedError, is_out_of_memory, one_line
from harness.protocol.job import Recipe
from harness.protocol.tensors import Array, Inputs
from harness.quality.ties import Selection

_PARAMETERS = {
    "topk": ("input", "k", "dim", "largest", "sorted"),
    "sort": ("input", "dim"),
    "argsort": ("input", "dim"),
}


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """Wraps a model to take positional tensors and return a flat tuple of tensors."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model = modules.builder(recipe)()
        self.recipe = recipe
        self.state = State(self.model, recipe.state)
        self.training = False

    def train(self, mode: bool = True) -> "Flattened":
        return self  # exporters call eval(), on which a loaded pt2 raises

    def call(self, *tensors: Any) -> Any:
        return modules.caller(self.model, self.recipe)(*tensors)

    def run(self, inputs: Inputs) -> list[tuple[str, Array]]:
        """Run the model once, then restore its initial state."""
        try:
            with torch.no_grad():
                outputs = modules.arrays(self.call(*as_tensors(inputs)))
            return [(name, array.copy()) for name, array in outputs]  # one may be the state itself
        finally:
            self.state.restore()

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(item for _, item in leaves(self.call(*tensors)) if torch.is_tensor(item))


def as_tensors(inputs: Inputs) -> tuple[Any, ...]:
    return tuple(
        torch.from_numpy(array.astype("float32")).bfloat16()
        if array.dtype.name == "bfloat16"
        else torch.tensor(array)
        for array in inputs.values()
    )


@contextmanager
def converting(title: str) -> Iterator[None]:
    """Report a converter's failure as the model being unsupported in the format `title`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CellError) or is_out_of_memory(error):
            raise
        traceback.print_exc()
        reason = f"it does not convert to {title}: {one_line(error)}"
        remedy = "the cell's log has the converter's whole message"
        raise UnsupportedError(reason, remedy) from error


def selections_of_recipe(task: FindRankings) -> Callable[[Inputs], list[Selection]]:
    assert task.recipe
    module = Flattened(task.recipe)
    return lambda inputs: selections(module, inputs)


def selections(module: Flattened, inputs: Inputs) -> list[Selection]:
    """Record the top-k and sort calls of one run, whose ties may be broken either way."""
    with _SelectionRecorder() as recorder:
        module.run(inputs)
    return list(recorder.selections)


class _SelectionRecorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.selections: list[Selection] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if names := _PARAMETERS.get(getattr(function, "__name__", "").partition(".")[0]):
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            scores, indices = given["input"], result if torch.is_tensor(result) else result[1]
            scores = scores.float() if scores.dtype == torch.bfloat16 else scores
            arrays = (tensor.numpy(force=True).copy() for tensor in (scores, indices))
            axis, ordered = given.get("dim", -1), given.get("sorted", True)
            self.selections.append(Selection(next(arrays), next(arrays), axis, ordered))
        return result
