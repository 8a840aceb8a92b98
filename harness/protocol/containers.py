"""Open whatever a model returns its outputs in. A deployment script holds a copy of this code."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested sequences, mappings and records in order, leaving out None."""
    if (items := _items(value)) is not None:
        for key, item in items:
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name or "output", value


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque | ValuesView):
        return enumerate(value)
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif fields := getattr(type(value), "__attrs_attrs__", None):
        names = [field.name for field in fields]
    elif fields := getattr(type(value), "__pydantic_fields__", None):
        names = list(fields)
    else:
        return None
    return [(name, getattr(value, name, None)) for name in names]
