"""Build a PyTorch module from its recipe. The exporter and the workers share this code."""

import importlib
import importlib.util
import inspect
import os
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.formats.torch import operators
from harness.formats.torch.checkpoints import load_weights
from harness.protocol.containers import leaves
from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.protocol.job import Recipe
from harness.protocol.tensors import Array

Builder = Callable[[], Any]


def builder(recipe: Recipe, device: Any = "cpu") -> Builder:
    """Import what the recipe needs now, and return the function that builds the module.

    Only an exported program is put on `device` here. Any other module can be moved afterwards.
    """
    construct = _pt2(recipe, device) if recipe.kind == "pt2" else _CONSTRUCTORS[recipe.kind](recipe)

    def build() -> Any:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(recipe.seed)
        module = construct()
        if not isinstance(module, torch.nn.Module):
            kind = type(module).__name__
            raise InvalidError(f"{recipe.name}() returned {kind}, not a torch.nn.Module", "python")
        if recipe.weights:
            _load_weights(module, Path(recipe.weights))
        return module if recipe.kind == "pt2" else module.eval()  # eval() raises on a pt2

    return build


def caller(module: Any, recipe: Recipe) -> Callable[..., Any]:
    """Wrap a module as a function of positional inputs."""
    call: Callable[..., Any] = module
    if keywords := recipe.keywords:

        def call(*inputs: Any) -> Any:
            positional = len(inputs) - len(keywords)
            named = dict(zip(keywords, inputs[positional:], strict=True))
            return module(*inputs[:positional], **named)

    if recipe.bfloat16:  # such inputs arrive as uint16
        call = _map_inputs(call, _from_bits)
    if recipe.writes_to_inputs:  # or each run would see what the last one left
        call = _map_inputs(call, torch.clone)
    return call


def _map_inputs(call: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *inputs: call(*map(change, inputs))


def _from_bits(tensor: Any) -> Any:
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def arrays(outputs: Any) -> list[tuple[str, Array]]:
    """Convert whatever a module returned to named arrays."""
    return [
        (name, (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))
        for name, tensor in leaves(outputs)
        if torch.is_tensor(tensor)
    ]


def _load_weights(module: Any, path: Path) -> None:
    try:
        load_weights(module, path)
    except (ValueError, RuntimeError) as error:
        problem = f"{path.name} does not fit this model: {one_line(error)}"
        raise InvalidError(problem, "weights") from error


def library(name: str, package: str | None = None) -> Any:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = f"pip install {package or name}"
        raise UnavailableError(f"{error.name} is not installed", remedy) from error


def _torchvision(recipe: Recipe) -> Builder:
    models = library("torchvision").models
    return lambda: models.get_model(recipe.name, **(recipe.arguments or {}))


def _python(recipe: Recipe) -> Builder:
    path = Path(str(recipe.path))
    sys.path.insert(0, str(path.parent))  # as when the file is run: its neighbours can be imported
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_factory"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InvalidError(f"{path.name} is not a Python file", "python")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if recipe.in_own_folder:
        os.chdir(path.parent)
    spec.loader.exec_module(module)
    factory: Builder | None = getattr(module, str(recipe.name), None)
    if factory is None:
        members = vars(module).items()
        defined = [key for key, item in members if getattr(item, "__module__", "") == name]
        problem = f"{path.name} has no {recipe.name}; it defines: {', '.join(defined)}"
        raise InvalidError(problem, "python")
    try:
        inspect.signature(factory).bind(**recipe.arguments or {})
    except TypeError as error:
        problem = f"{recipe.name}() does not take these `args`: {error}"
        raise InvalidError(problem, "args" if recipe.arguments else "python") from None
    return partial(factory, **recipe.arguments or {})


def _pt2(recipe: Recipe, device: Any) -> Builder:
    """Load an exported program. `Module.to` would not change the device named in its graph."""
    from torch.export.passes import move_to_device_pass

    return lambda: move_to_device_pass(torch.export.load(recipe.path), device).module()


def _timm(recipe: Recipe) -> Builder:
    timm = library("timm")
    if not recipe.path:
        return lambda: timm.create_model(recipe.name, **(recipe.arguments or {}))
    return lambda: timm.create_model(f"local-dir:{recipe.path}", pretrained=True)


def _huggingface(recipe: Recipe) -> Builder:
    architecture = getattr(library("transformers"), str(recipe.name))

    def construct() -> Any:
        module, loading = architecture.from_pretrained(
            recipe.path, use_safetensors=True, local_files_only=True, dtype=torch.float32,
            output_loading_info=True, ignore_mismatched_sizes=True,
        )  # fmt: skip
        # It fills these at random, and only logs that.
        mismatched = [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]
        module.unloaded_weights = sorted({*loading["missing_keys"], *mismatched})
        module.config.use_cache = False
        if (
            "ForSequenceClassification" in str(recipe.name)
            and getattr(module.config, "pad_token_id", 0) is None
        ):
            module.config.pad_token_id = -1  # no row is padded, and without one it refuses batches
        return module

    return construct


_CONSTRUCTORS = {
    "torchvision": _torchvision,
    "python": _python,
    "timm": _timm,
    "huggingface": _huggingface,
    "op": operators.builder,
}
