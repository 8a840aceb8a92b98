"""A module in the form that exporters take."""

from typing import Any

import torch

from harness.formats.torch import modules
from harness.protocol.job import Recipe
from harness.protocol.tensors import leaves


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """Tensors go in, in order, and a flat tuple of tensors comes out."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model = modules.builder(recipe)()
        self.recipe = recipe
        self.training = False

    def train(self, mode: bool = True) -> "Flattened":
        return self  # exporters call eval(), on which a loaded pt2 raises

    def call(self, *tensors: Any) -> Any:
        return modules.caller(self.model, self.recipe)(*tensors)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(item for _, item in leaves(self.call(*tensors)) if torch.is_tensor(item))
