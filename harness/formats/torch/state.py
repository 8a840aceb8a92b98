"""Restore what a run changes in a module. A deployment script holds a copy of this code."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

_ABSENT: Any = object()


class State:
    """A snapshot of some of a module's attributes, given by dotted name."""

    def __init__(self, module: Any, names: Iterable[str]) -> None:
        self._saved: list[tuple[Any, str, Any, Any]] = []
        for path, _, name in (dotted.rpartition(".") for dotted in names):
            owner = module.get_submodule(path) if path else module
            value = getattr(owner, name, _ABSENT)
            saved = value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)
            self._saved.append((owner, name, value, saved))

    def restore(self) -> None:
        for owner, name, value, saved in self._saved:
            if value is _ABSENT:
                vars(owner).pop(name, None)
            elif torch.is_tensor(value) and value.shape == saved.shape:
                with torch.no_grad():  # in place, since others may hold views of it
                    setattr(owner, name, value.copy_(saved))
            elif torch.is_tensor(value):
                value.data = saved.clone()
                setattr(owner, name, value)
            else:
                setattr(owner, name, copy.deepcopy(saved))
