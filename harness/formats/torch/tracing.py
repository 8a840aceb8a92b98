"""Run a module once and watch it: which inputs look up tables, and whether it writes to them."""

import hashlib
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.formats.graphs import Lookups
from harness.formats.torch import modules
from harness.matrix.inputs import DeclaredInput
from harness.matrix.models import InputSpec
from harness.protocol.job import Recipe
from harness.protocol.tensors import leaves
from harness.tasks import Describe

_UNSIZED = 8  # for an axis that nothing has sized yet
# Functions whose results hold elements of their first argument, unchanged.
_CARRIERS = frozenset((
    "__getitem__", "cat", "chunk", "clone", "contiguous", "detach", "expand", "flatten", "int",
    "long", "narrow", "pad", "permute", "repeat", "reshape", "select", "slice", "split", "squeeze",
    "stack", "t", "to", "transpose", "type", "unbind", "unsqueeze", "view",
))  # fmt: skip


@dataclass(frozen=True)
class InputTrace:
    writes_to_inputs: bool
    answers: str | None  # a digest of the outputs; None where it did not run to the end


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lookups = Lookups()
        self._followed: dict[int, Any] = {}  # holding them keeps their ids from being used again

    def follow(self, tensor: Any) -> None:
        self._followed[id(tensor)] = tensor

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if len(args) > 1:
            self._note_lookup(name, args, is_operator=hasattr(function, "overloadpacket"))
        result = function(*args, **(kwargs or {}))
        if name in _CARRIERS and args:
            for source in (tensor for _, tensor in leaves(args[0]) if id(tensor) in self._followed):
                for _, tensor in leaves(result):
                    self.follow(tensor)
                    self.lookups.add_flow(id(source), id(tensor))
        return result

    def _note_lookup(self, name: str, args: Any, is_operator: bool) -> None:
        if name in ("embedding", "embedding_bag"):
            table, indices = args[:2] if is_operator else args[1::-1]
            rows = len(table)
        elif name == "one_hot" and args[1] > 0:
            indices, rows = args[:2]
        elif name == "__getitem__" and torch.is_tensor(args[1]) and args[1].dtype != torch.bool:
            indices, rows = args[1], len(args[0])
        elif name in ("index_select", "gather") and len(args) > 2:
            indices, rows = args[2], args[0].shape[args[1]]
        else:
            return
        if id(indices) in self._followed:
            self.lookups.add_table(id(indices), rows)


def trace_inputs(
    module: Any, recipe: Recipe, inputs: list[DeclaredInput], task: Describe
) -> InputTrace:
    """Sets each input's `index_bound`. One with no `dtype` that looks up a table becomes int64."""
    model = task.model
    sizes = {"batch": task.batch_size} | model.sizes
    sizes |= model.data_shapes[0].dims if model.data_shapes else {}
    if recipe.kind != "pt2":
        sizes["batch"] = min(sizes["batch"], 2)
    specs = [model.inputs.get(item.name, InputSpec()) for item in inputs]
    torch.manual_seed(0)
    tensors = [_example(item, spec, sizes) for item, spec in zip(inputs, specs, strict=True)]
    watcher, answers = _Watcher(), None
    for tensor in tensors:
        watcher.follow(tensor)
    try:
        with torch.no_grad(), watcher:
            outputs = modules.caller(module, recipe)(*tensors)
        raw = b"".join(array.tobytes() for _, array in modules.arrays(outputs))
        answers = hashlib.sha256(raw).hexdigest()
    except Exception:  # if real inputs fail too, the cells will say so
        traceback.print_exc()
    retyped = False
    for item, spec, tensor in zip(inputs, specs, tensors, strict=True):
        item.index_bound = watcher.lookups.bound(id(tensor))
        if (
            item.index_bound
            and tensor.is_floating_point()
            and not spec.dtype
            and recipe.kind != "pt2"
        ):
            item.dtype, retyped = "int64", True
    if retyped:
        return trace_inputs(module, recipe, inputs, task)
    return InputTrace(any(tensor._version for tensor in tensors), answers)


def _example(item: DeclaredInput, spec: InputSpec, sizes: dict[str, int]) -> Any:
    axes = spec.shape or item.shape or []
    shape = [axis if isinstance(axis, int) else sizes.get(str(axis), _UNSIZED) for axis in axes]
    dtype = getattr(torch, item.dtype)
    if "mask" in item.name.lower():
        return torch.ones(shape, dtype=dtype)
    return (
        torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.zeros(shape, dtype=dtype)
    )
