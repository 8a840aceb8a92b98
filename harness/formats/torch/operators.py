"""PyTorch equivalents of ONNX operators.

An equivalent takes the node's attributes, and returns a function of its inputs: so nothing is
looked up in a timed run. PyTorch is imported late, since the exporter needs only the list.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from harness.protocol.job import Recipe

Function = Callable[..., Any]

_OLDEST_OPSET = 13  # before it, Softmax flattens its input


def _layer_norm(torch: Any, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Function:
    layer_norm = torch.nn.functional.layer_norm

    def call(x: Any, scale: Any, bias: Any = None) -> Any:
        shape = x.shape[axis:]
        if scale.shape == shape and (bias is None or bias.shape == shape):
            return layer_norm(x, shape, scale, bias, epsilon)
        scaled = layer_norm(x, shape, None, None, epsilon) * scale  # ONNX broadcasts them
        return scaled if bias is None else scaled + bias

    return call


def _top_k(torch: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Function:
    return lambda x, k: tuple(torch.topk(x, int(k), axis, bool(largest), bool(sorted)))


def _gemm(
    torch: Any, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Function:
    def call(a: Any, b: Any, c: Any = None) -> Any:
        a, b = a.T if transA else a, b.T if transB else b
        if c is not None:
            return torch.addmm(c, a, b, beta=beta, alpha=alpha)
        return torch.mm(a, b) if alpha == 1 else torch.mm(a, b).mul_(alpha)

    return call


def _conv(
    torch: Any,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Function:
    functional = torch.nn.functional
    by_rank = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}

    def call(x: Any, w: Any, bias: Any = None) -> Any:
        rank = w.dim() - 2
        steps, gaps = strides or [1] * rank, dilations or [1] * rank
        before, after = (pads[:rank], pads[rank:]) if pads else ([0] * rank,) * 2
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], w.shape[2:], steps, gaps, strict=True)
            totals = [max(0, (k - 1) * gap - (size - 1) % step) for size, k, step, gap in axes]
            before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
            after = [total - first for total, first in zip(totals, before, strict=True)]
        if before != after:
            pairs = zip(before[::-1], after[::-1], strict=True)
            x, before = functional.pad(x, [side for pair in pairs for side in pair]), [0] * rank
        return by_rank[rank](x, w, bias, steps, before, gaps, group)

    return call


def _attention(
    torch: Any,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
) -> Function:
    attend = partial(torch.nn.functional.scaled_dot_product_attention, scale=scale)

    def call(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        if q.dim() == 3:  # the heads lie side by side in the last axis
            heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
            q, k, v = (tensor.unflatten(2, (count, -1)).transpose(1, 2) for tensor, count in heads)
            return call(q, k, v, mask).transpose(1, 2).flatten(2)
        grouped = q.shape[1] != k.shape[1]
        if mask is None or not is_causal:
            return attend(q, k, v, mask, is_causal=bool(is_causal), enable_gqa=grouped)
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
        mask = mask & ~future if mask.dtype == torch.bool else mask.masked_fill(future, -np.inf)
        return attend(q, k, v, mask, enable_gqa=grouped)

    return call


def _torch_function(name: str) -> Callable[[Any], Function]:
    return lambda torch: getattr(torch, name)


_EQUIVALENTS: dict[str, Callable[..., Function]] = {
    "LayerNormalization": _layer_norm,
    "Softmax": lambda torch, axis=-1: partial(torch.softmax, dim=axis),
    "LogSoftmax": lambda torch, axis=-1: partial(torch.log_softmax, dim=axis),
    "TopK": _top_k,
    "Gemm": _gemm,
    "Conv": _conv,
    "Gelu": lambda torch, approximate="none": partial(
        torch.nn.functional.gelu, approximate=approximate
    ),
    "Attention": _attention,
    **{
        name: _torch_function(name.lower())
        for name in ("MatMul", "Add", "Sub", "Mul", "Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Sqrt")
    },
}


def has_equivalent(name: str, opset: int, attributes: Mapping[str, Any], inputs: list[str]) -> bool:
    if name not in _EQUIVALENTS or opset < _OLDEST_OPSET:
        return False
    has_cache = name == "Attention" and len(inputs) > 4
    understood = inspect.signature(_EQUIVALENTS[name]).parameters
    return attributes.keys() <= understood.keys() and not has_cache


def builder(recipe: Recipe) -> Callable[[], Any]:
    """Return a builder. The recipe gives the node's `attributes` and its `fed` input positions."""
    assert recipe.name and recipe.arguments and recipe.path
    path = recipe.path
    torch: Any = importlib.import_module("torch")
    function = _EQUIVALENTS[recipe.name](torch, **recipe.arguments["attributes"])
    fed = recipe.arguments["fed"]

    class Operator(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, constants: dict[int, Any]) -> None:
            super().__init__()
            self.arguments: list[Any] = [None] * (max([*fed, *constants]) + 1)
            self.stored = {}
            if recipe.bfloat16:  # its inputs arrive as bits, so this tells the precision
                self.register_buffer("precision", torch.zeros(1, dtype=torch.bfloat16))
            for position, array in constants.items():
                if recipe.name == "TopK" and position == 1:  # on a GPU, reading it would wait
                    self.arguments[position] = array.item()
                else:  # a buffer follows the module to its device and precision
                    self.stored[position] = f"constant_{position}"
                    self.register_buffer(self.stored[position], torch.from_numpy(array))

        def forward(self, *inputs: Any) -> Any:
            arguments = self.arguments.copy()
            for position, name in self.stored.items():
                arguments[position] = self._buffers[name]
            for position, tensor in zip(fed, inputs, strict=True):
                arguments[position] = tensor
            return function(*arguments)

    def build() -> Any:
        with np.load(path) as stored:
            return Operator({int(position): stored[position] for position in stored.files})

    return build
