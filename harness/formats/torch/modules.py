"""Build a PyTorch module from its source. The exporter and the workers share this one recipe."""

import importlib
import importlib.util
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.worker.tensors import Array, leaves

Source = Mapping[str, Any]
Builder = Callable[[], Any]


def builder(source: Source) -> Builder:
    """Import what the source needs now, and return the function that builds the module."""
    construct = _CONSTRUCTORS[source["kind"]](source)

    def build() -> Any:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(source["seed"])
        module = construct()
        if not isinstance(module, torch.nn.Module):
            kind = type(module).__name__
            raise InvalidError(
                f"{source['name']}() returned {kind}, not a torch.nn.Module", "python"
            )
        if source.get("weights"):
            _load_weights(module, Path(source["weights"]))
        return module if source["kind"] == "pt2" else module.eval()  # eval() raises on a pt2

    return build


def caller(module: Any, source: Source) -> Callable[..., Any]:
    """The module as a function of its inputs, in order."""
    call: Callable[..., Any] = module
    if keywords := source.get("keywords"):

        def call(*inputs: Any) -> Any:
            positional = len(inputs) - len(keywords)
            named = dict(zip(keywords, inputs[positional:], strict=True))
            return module(*inputs[:positional], **named)

    if source.get("bfloat16"):  # such inputs travel as their bits
        call = _with_inputs(call, _from_bits)
    if source.get("writes_to_inputs"):  # or each run would see what the last one left
        call = _with_inputs(call, torch.clone)
    return call


def _with_inputs(call: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *inputs: call(*map(change, inputs))


def _from_bits(tensor: Any) -> Any:
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def arrays(outputs: Any) -> list[tuple[str, Array]]:
    return [
        (name, (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))
        for name, tensor in leaves(outputs)
        if torch.is_tensor(tensor)
    ]


def read_weights(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        state = library("safetensors.torch", "safetensors").load_file(path)
    else:
        state = torch.load(path, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model_state_dict", "model"):  # a training checkpoint
        if isinstance(state.get(key), Mapping):
            return state[key]
    return state


def _load_weights(module: Any, path: Path) -> None:
    state = read_weights(path)
    if not any(key.startswith("module.") for key in module.state_dict()):  # from DataParallel
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        problem = f"{path.name} does not fit this model: {one_line(error)}"
        raise InvalidError(problem, "weights") from error


def library(name: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = f"pip install {package or name}"
        raise UnavailableError(f"{error.name} is not installed", remedy) from error


def _torchvision(source: Source) -> Builder:
    models = library("torchvision").models
    return lambda: models.get_model(source["name"], **source["arguments"])


def _python(source: Source) -> Builder:
    path = Path(source["path"])
    sys.path.insert(0, str(path.parent))  # as when the file is run: its neighbours can be imported
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_factory"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InvalidError(f"{path.name} is not a Python file", "python")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    factory: Builder | None = getattr(module, source["name"], None)
    if factory is None:
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", "") == name]
        raise InvalidError(
            f"{path.name} has no {source['name']}; it defines: {', '.join(own)}", "python"
        )
    return factory


def _pt2(source: Source) -> Builder:
    return lambda: torch.export.load(source["path"]).module()


def _timm(source: Source) -> Builder:
    timm = library("timm")
    if not source.get("path"):
        return lambda: timm.create_model(source["name"], **source["arguments"])
    return lambda: timm.create_model(f"local-dir:{source['path']}", pretrained=True)


def _huggingface(source: Source) -> Builder:
    architecture = getattr(library("transformers"), source["name"])

    def construct() -> Any:
        module = architecture.from_pretrained(
            source["path"], use_safetensors=True, local_files_only=True, dtype=torch.float32
        )
        module.config.use_cache = False
        return module

    return construct


def _operator(source: Source) -> Builder:
    from harness.formats.torch import operators as torch_operators

    return torch_operators.builder(source)


_CONSTRUCTORS = {
    "torchvision": _torchvision,
    "python": _python,
    "pt2": _pt2,
    "timm": _timm,
    "huggingface": _huggingface,
    "op": _operator,
}
