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
    """The state dict in a file. No pickled code is run."""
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
    """Without the prefixes of wrappers."""
    return _HOLDERS.sub("", _WRAPPERS.sub("", key))


def load_weights(module: Any, path: Path) -> None:
    """Raises ValueError where the keys differ, and RuntimeError where the shapes do."""
    state, wanted = read_weights(path), module.state_dict().keys()
    own = {bare_key(key): key for key in wanted}
    if not state.keys() <= wanted and len(own) == len(wanted):
        held = {key: state[key] for key in state if _HOLDERS.match(_WRAPPERS.sub("", key))}
        # Beside the model, a trainer may hold others, such as its loss.
        state = held if held and own.keys() <= set(map(bare_key, held)) else state
        renamed = {own.get(bare_key(key), key): value for key, value in state.items()}
        state = renamed if len(renamed) == len(state) else state
    lacking, extra = module.load_state_dict(state, strict=False)
    sides = [("only the model has", lacking), ("only the file has", extra)]
    if lacking or extra:
        raise ValueError("; ".join(f"{side} {some(keys)}" for side, keys in sides if keys))


def some(keys: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(keys) - _KEYS_SHOWN} more" if keys[_KEYS_SHOWN:] else ""
    return ", ".join(keys[:_KEYS_SHOWN]) + more
