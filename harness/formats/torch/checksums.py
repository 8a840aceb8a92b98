"""A checksum of every attribute of a module, to see which of them a run changes."""

import io
import pickle
import zlib
from contextlib import suppress
from typing import Any

import torch

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def checksums(module: Any) -> dict[str, int]:
    """Checksum a module's weights, buffers and plain attributes, by dotted name."""
    values = dict([*module.named_parameters(), *module.named_buffers()])
    for path, layer in module.named_modules():
        attributes = {
            name: value for name, value in vars(layer).items() if name not in _MODULE_INTERNALS
        }
        if not isinstance(layer, torch.fx.GraphModule | torch.jit.ScriptModule):
            values |= {f"{path}.{name}".lstrip("."): value for name, value in attributes.items()}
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
