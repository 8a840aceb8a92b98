"""A checksum of every attribute of a module, to see which of them a run changes."""

import io
import pickle
import zlib
from contextlib import suppress
from typing import Any

import torch

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def checksums(module: Any) -> dict[str, int]:
    """By dotted name: weights, buffers and plain attributes."""
    values = dict([*module.named_parameters(), *module.named_buffers()])
    for path, layer in module.named_modules():
        own = {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}
        if not isinstance(layer, torch.fx.GraphModule | torch.jit.ScriptModule):
            values |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    found = {}
    for name, value in values.items():
        with suppress(Exception):  # what cannot be pickled cannot be put back either
            _Summary(stream := io.BytesIO()).dump(value)
            found[name] = zlib.crc32(stream.getvalue())
    return found


class _Summary(pickle.Pickler):
    """Pickles a tensor as a checksum, and a module as nothing: its attributes are read apart."""

    def persistent_id(self, value: Any) -> object:
        if torch.is_tensor(value):
            raw = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
            return f"{value.shape} {zlib.crc32(raw)}"
        return "module" if isinstance(value, torch.nn.Module) else None
