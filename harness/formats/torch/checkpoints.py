"""Load a checkpoint, whatever wrapped the model. A deployment script holds a copy of this code."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

# torch.compile, DataParallel and FSDP may wrap any part. Lightning holds the whole in an attribute.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module)\.")
_HOLDERS = re.compile(r"^((model|net)\.)+")
_KEYS_SHOWN = 3


def read_weights(path: Path) -> Any:
    """Read the state dict in a file without running pickled code."""
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        state = load_file(path)
    else:
        state = torch.load(path, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model_state_dict", "model"):  # a training checkpoint
        if isinstance(state.get(key), Mapping):
            return state[key]
    return state


def bare_key(key: str) -> str:
    """Strip the prefixes that wrappers add to a state dict key."""
    return _HOLDERS.sub("", _WRAPPERS.sub("", key))


def load_weights(module: Any, path: Path) -> None:
    """Load a checkpoint. Raise ValueError if the keys differ, RuntimeError if the shapes do."""
    state, wanted = read_weights(path), module.state_dict().keys()
    model_keys = {bare_key(key): key for key in wanted}
    if not state.keys() <= wanted and len(model_keys) == len(wanted):
        nested = {key: state[key] for key in state if _HOLDERS.match(_WRAPPERS.sub("", key))}
        # Beside the model, a trainer may hold others, such as its loss.
        state = nested if nested and model_keys.keys() <= set(map(bare_key, nested)) else state
        renamed = {model_keys.get(bare_key(key), key): value for key, value in state.items()}
        state = renamed if len(renamed) == len(state) else state
    missing, extra = module.load_state_dict(state, strict=False)
    sides = [("only the model has", missing), ("only the file has", extra)]
    if missing or extra:
        raise ValueError("; ".join(f"{side} {some(keys)}" for side, keys in sides if keys))


def some(keys: Sequence[str]) -> str:
    """Join the first few keys, and say how many more there are."""
    more = f" and {len(keys) - _KEYS_SHOWN} more" if keys[_KEYS_SHOWN:] else ""
    return ", ".join(keys[:_KEYS_SHOWN]) + more
