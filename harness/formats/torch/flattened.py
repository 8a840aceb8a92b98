"""A module in the form that exporters take."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness.formats.torch import modules
from harness.formats.torch.state import State
from harness.protocol.containers import leaves
from harness.protocol.failures import CellError, UnsupportedError, is_out_of_memory, one_line
from harness.protocol.job import Recipe
from harness.protocol.tensors import Array, Inputs


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """Tensors go in, in order, and a flat tuple of tensors comes out."""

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
        """One run from the first state, to which the module then returns."""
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
    """A converter's failure says that the model does not suit its format."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CellError) or is_out_of_memory(error):
            raise
        traceback.print_exc()
        reason = f"it does not convert to {title}: {one_line(error)}"
        raise UnsupportedError(
            reason, "the cell's log has the converter's whole message"
        ) from error
