"""Watch a module for its top-k and sort calls, whose ties may go either way."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.build.requests import FindRankings
from harness.formats.torch.flattened import Flattened
from harness.protocol.tensors import Inputs
from harness.quality.ties import Selection

_PARAMETERS = {
    "topk": ("input", "k", "dim", "largest", "sorted"),
    "sort": ("input", "dim"),
    "argsort": ("input", "dim"),
}


def of_recipe(task: FindRankings) -> Callable[[Inputs], list[Selection]]:
    assert task.recipe
    module = Flattened(task.recipe)
    return lambda inputs: selections(module, inputs)


def selections(module: Flattened, inputs: Inputs) -> list[Selection]:
    """Record the top-k and sort calls of one run, whose ties may be broken either way."""
    with _SelectionRecorder() as recorder:
        module.run(inputs)
    recorded: list[Selection] = recorder.selections
    return recorded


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
