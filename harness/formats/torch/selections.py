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
    """Those of one run."""
    with _Watcher() as watcher:
        module.run(inputs)
    found: list[Selection] = watcher.found
    return found


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Selection] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if names := _PARAMETERS.get(getattr(function, "__name__", "").partition(".")[0]):
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            scores, indices = given["input"], result if torch.is_tensor(result) else result[1]
            scores = scores.float() if scores.dtype == torch.bfloat16 else scores
            arrays = (each.numpy(force=True).copy() for each in (scores, indices))
            axis, ordered = given.get("dim", -1), given.get("sorted", True)
            self.found.append(Selection(next(arrays), next(arrays), axis, ordered))
        return result
