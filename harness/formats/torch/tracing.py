"""Trace a run of a module: how it uses its inputs, what it returns, and what it changes."""

import hashlib
import io
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.build.requests import Describe
from harness.formats.inspection import Lookups
from harness.formats.torch import modules
from harness.matrix.axes import Axis, DeclaredInput, evaluate, holds_length
from harness.matrix.models import InputSpec
from harness.protocol.containers import leaves
from harness.protocol.failures import InvalidError
from harness.protocol.job import Recipe

_DEFAULT_AXIS_SIZE = 8  # for an axis that nothing has sized yet
# Functions whose results hold elements of their first argument, unchanged.
_PASS_THROUGH_OPS = frozenset((
    "__getitem__", "as_tensor", "cat", "chunk", "clone", "contiguous", "cpu", "detach", "expand",
    "flatten", "int", "long", "narrow", "pad", "permute", "repeat", "reshape", "select", "slice",
    "split", "squeeze", "stack", "t", "to", "transpose", "type", "unbind", "unsqueeze", "view",
))  # fmt: skip
_PLAIN = (Number, str, bytes, Enum, torch.dtype, torch.device)
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class InputTrace:
    writes_to_inputs: bool
    answers: str | None  # a digest of the outputs; None where it did not run to the end
    training: bool  # dropout was on
    state: tuple[str, ...]  # the attributes that every run changes
    numbers: list[str]  # the outputs that are no tensors


class _InputTracer(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lookups = Lookups()
        self.training = False
        self._followed: dict[int, Any] = {}  # holding them keeps their ids from being used again

    def follow(self, tensor: Any) -> None:
        self._followed[id(tensor)] = tensor

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if len(args) > 1:
            self._note_lookup(name, args, is_operator=hasattr(function, "overloadpacket"))
            self._note_length(name, args)
        if "dropout" in name:
            given = dict(zip(("input", "p", "train"), args, strict=False)) | (kwargs or {})
            self.training |= bool(given.get("p") and given.get("training", given.get("train")))
        result = function(*args, **(kwargs or {}))
        if name in _PASS_THROUGH_OPS and args:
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

    def _note_length(self, name: str, args: Any) -> None:
        if name == "_pack_padded_sequence":
            self.lookups.add_length(id(args[1]), args[0].shape[bool(args[2])])
            self.follow(args[1])
        elif name.strip("_") in ("lt", "le", "gt", "ge"):  # as a padding mask is made
            for positions, limit in (args[:2], args[1::-1]):
                if id(limit) in self._followed and torch.is_tensor(positions) and positions.dim():
                    size = positions.shape[-1]
                    if size > 1 and bool((positions == torch.arange(size)).all()):
                        self.lookups.add_length(id(limit), size)


def trace_inputs(
    module: Any, recipe: Recipe, inputs: list[DeclaredInput], task: Describe
) -> InputTrace:
    """Run a module and mark its inputs' roles. Untyped indices and lengths become int64."""
    model = task.model
    sizes = {"batch": task.batch_size} | model.sizes
    sizes |= model.data_shapes[0].dims if model.data_shapes else {}
    if recipe.kind != "pt2":
        sizes["batch"] = min(sizes["batch"], 2)
    specs = [model.inputs.get(item.name, InputSpec()) for item in inputs]
    written = [spec.shape or item.shape or [] for item, spec in zip(inputs, specs, strict=True)]
    by_size: dict[Axis, Axis] = {
        _size(axis, sizes): axis for axes in written for axis in axes if axis != "batch"
    }

    def examples(integer: int) -> list[Any]:
        return [_example(*pair, sizes, integer) for pair in zip(inputs, written, strict=True)]

    torch.manual_seed(0)
    call, tensors = modules.caller(module, recipe), examples(0)
    tracer, outputs = _InputTracer(), None
    for tensor in tensors:
        tracer.follow(tensor)
    with _ignore_failure(), tracer:
        outputs = [call(*tensors)]
    before = [(item.dtype, item.fill) for item in inputs]
    for item, spec, tensor in zip(inputs, specs, tensors, strict=True):
        known = item.length
        tracer.lookups.mark(item, id(tensor))
        item.length = known or by_size.get(item.length, item.length)
        if (item.index_bound or item.fill == "length") and not spec.dtype and recipe.kind != "pt2":
            item.dtype = "int64" if tensor.is_floating_point() else item.dtype
    if before != [(item.dtype, item.fill) for item in inputs]:
        return trace_inputs(module, recipe, inputs, task)
    numbers = _scalar_outputs(outputs[0], model.source) if outputs else []
    raw = b"".join(array.tobytes() for _, array in modules.arrays(outputs))
    return InputTrace(
        writes_to_inputs=any(tensor._version for tensor in tensors),
        answers=hashlib.sha256(raw).hexdigest() if outputs else None,
        training=tracer.training,
        state=() if model.huggingface else _stateful_attributes(module, lambda: call(*examples(1))),
        numbers=numbers,
    )


@contextmanager
def _ignore_failure() -> Iterator[None]:
    """Log and ignore a failure. If the real inputs fail too, the cells report it."""
    try:
        with torch.no_grad():
            yield
    except Exception:
        traceback.print_exc()


def _size(axis: Axis, sizes: dict[str, int]) -> int:
    size = axis if isinstance(axis, int) else sizes.get(str(axis), evaluate(axis, sizes))
    return _DEFAULT_AXIS_SIZE if size is None else size


def _example(item: DeclaredInput, axes: Sequence[Axis], sizes: dict[str, int], integer: int) -> Any:
    shape, dtype = [_size(axis, sizes) for axis in axes], getattr(torch, item.dtype)
    if "mask" in item.name.lower():
        return torch.ones(shape, dtype=dtype)
    if holds_length(item):
        return torch.full(shape, _size(item.length or 1, sizes), dtype=dtype)
    if dtype.is_floating_point:
        return torch.rand(shape).to(dtype)
    return torch.full(shape, integer if item.index_bound != 1 else 0, dtype=dtype)


def _scalar_outputs(outputs: Any, key: str) -> list[str]:
    """List the outputs that are plain numbers, and reject objects that may hide a tensor."""
    for name, value in leaves(outputs):
        if not torch.is_tensor(value) and not isinstance(value, _PLAIN):
            problem = (
                f"forward() returns a {type(value).__name__} as `{name}`, which cannot be opened; "
                "return tensors, alone or in tuples, lists, dicts or dataclasses"
            )
            raise InvalidError(problem, key)
    return [name for name, value in leaves(outputs) if isinstance(value, Number)]


def _stateful_attributes(module: Any, run: Callable[[], object]) -> tuple[str, ...]:
    """List the attributes that a second run changes, which excludes caches filled once."""
    before = _checksums(module)
    with _ignore_failure():
        run()
    return tuple(name for name, now in _checksums(module).items() if before.get(name) != now)


def _checksums(module: Any) -> dict[str, int]:
    """Checksum a module's weights, buffers and plain attributes, by dotted name."""
    values = dict([*module.named_parameters(), *module.named_buffers()])
    for path, layer in module.named_modules():
        if not isinstance(layer, torch.fx.GraphModule | torch.jit.ScriptModule):
            for name, value in vars(layer).items():
                if name not in _MODULE_INTERNALS:
                    values[f"{path}.{name}".lstrip(".")] = value
    sums = {}
    for name, value in values.items():
        with suppress(Exception):  # what cannot be pickled cannot be restored either
            _ChecksumPickler(stream := io.BytesIO()).dump(value)
            sums[name] = zlib.crc32(stream.getvalue())
    return sums


class _ChecksumPickler(pickle.Pickler):
    """Pickles a tensor as its checksum and skips submodules, which are checksummed separately."""

    def persistent_id(self, value: Any) -> object:
        if torch.is_tensor(value):
            raw = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
            return f"{value.shape} {zlib.crc32(raw)}"
        return "module" if isinstance(value, torch.nn.Module) else None
