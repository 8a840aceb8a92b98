"""Save an in-memory module as files that a factory can load in another process."""

import inspect
import io
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from harness import digests
from harness.errors import BadInputError
from harness.protocol.failures import in_words
from harness.system.cache import Cache
from harness.system.reads import not_installed

_FACTORY = """from pathlib import Path

import torch


def build():
    return torch.load(Path(__file__).with_name("module.pickle"), "cpu", weights_only=False)
"""


def entry_for(module: Any, example_inputs: Any, values: bool) -> tuple[dict[str, Any], int]:
    """Return a module's `models` entry and batch size. With `values`, the example is timed."""
    if not isinstance(module, torch.nn.Module):
        kind = type(module).__name__
        raise BadInputError(
            f"model: expected a name, a path, a mapping or a torch.nn.Module, not {kind}"
        )
    arrays = _example_arrays(module, example_inputs)
    files = {"module.pickle": _pickle_module(module), "model.py": _FACTORY.encode()}
    for number, (array, _) in enumerate(arrays.values()):
        np.save(stream := io.BytesIO(), array)
        files[f"example_{number}.npy"] = stream.getvalue()

    def fill(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)

    folder = Cache().entry("module", digests.of_bytes(*files.values()), fill)
    batch = next((len(array) for array, _ in arrays.values() if array.ndim), 1)
    inputs = {
        name: {
            "shape": ["batch", *array.shape[1:]] if array.shape[:1] == (batch,) else [*array.shape],
            "dtype": dtype,
            **({"file": folder / f"example_{number}.npy"} if values else {}),
        }
        for number, (name, (array, dtype)) in enumerate(arrays.items())
    }
    entry = {
        "name": type(module).__name__,
        "python": f"{folder / 'model.py'}:build",
        "inputs": inputs,
    }
    return entry, batch


def _example_arrays(module: Any, example: Any) -> dict[str, tuple[Any, str]]:
    """Map each input's name to its example array and the dtype that the model takes."""
    if example is None:
        raise BadInputError("example_inputs: a module needs them, as in example_inputs=(x,)")
    if not isinstance(example, Mapping):
        given = example if isinstance(example, tuple | list) else [example]
        parameters = inspect.signature(module.forward).parameters.values()
        names = [param.name for param in parameters if param.kind == param.POSITIONAL_OR_KEYWORD]
        names += [f"input_{number}" for number in range(len(names), len(given))]
        example = dict(zip(names, given, strict=False))
    weights = next(
        (param.dtype for param in module.parameters() if param.is_floating_point()), None
    )
    arrays = {}
    for name, value in example.items():
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
            value = value.to(weights or torch.float32) if value.dtype == torch.float64 else value
        if not torch.is_tensor(value):
            kind = type(value).__name__
            raise BadInputError(
                f"example_inputs: {name} is a {kind}, not a tensor or a NumPy array"
            )
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        arrays[name] = array, str(value.dtype).removeprefix("torch.")
    return arrays


def _pickle_module(module: Any) -> bytes:
    """Pickle a module with the code of the caller's classes, which others cannot import."""
    python_modules = {
        sys.modules.get(kind.__module__) for m in module.modules() for kind in type(m).__mro__
    }
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as undo:
        for python_module in filter(None, python_modules):
            is_user_code = not_installed({Path(getattr(python_module, "__file__", None) or "")})
            if is_user_code and python_module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(python_module)
                undo.callback(cloudpickle.unregister_pickle_by_value, python_module)
        try:
            torch.save(module, stream := io.BytesIO(), pickle_module=cloudpickle)
        except Exception as error:
            problem = f"model: it cannot be copied to another process ({in_words(error)})"
            raise BadInputError(f"{problem}; give it as {{'python': 'net.py:Net'}}") from error
    return stream.getvalue()
