"""Move a module to its device and precision. A deployment holds a copy of this code."""

from itertools import chain
from typing import Any

import torch


def place(module: Any, device: Any, floats: Any) -> Any:
    """Do as `module.to`, but leave in fp32 what transformers would, had it loaded `floats`."""
    if not (floats and (names := _kept_in_fp32(module, floats))):
        return module.to(device, dtype=floats)
    kept = {name: tensor.data for name, tensor in _tensors(module) if name in names}
    module.to(device, dtype=floats)
    for name, tensor in _tensors(module):
        if name in kept:
            tensor.data = kept[name].to(device)
    return module


def overflowing_layers(module: Any) -> set[str]:
    """Name the layers that transformers keeps in fp32 in an fp16 model, such as T5's `wo`."""
    return {
        name.split(".")[-2]
        for name in _kept_in_fp32(module, torch.float16)
        if name.endswith(".weight")
    }


def _kept_in_fp32(module: Any, floats: Any) -> set[str]:
    names = set()
    for prefix, part in module.named_modules():
        if not hasattr(part, "_keep_in_fp32_modules"):
            continue
        # These overflow, and rounded frequencies would turn each position by the wrong angle.
        patterns = [*(getattr(part, "_keep_in_fp32_modules_strict", None) or ())]
        patterns += (part._keep_in_fp32_modules or ()) if floats == torch.float16 else ()
        names |= {
            f"{prefix}.{name}".lstrip(".")
            for name, _ in _tensors(part)
            if name.endswith("inv_freq") or any(f".{p}." in f".{name}." for p in patterns)
        }
    return names


def _tensors(module: Any) -> list[tuple[str, Any]]:
    lists = module.named_parameters, module.named_buffers
    return list(chain.from_iterable(listed(remove_duplicate=False) for listed in lists))
