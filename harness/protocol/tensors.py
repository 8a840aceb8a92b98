"""Tensors in memory. They are NumPy arrays, but naming them takes no NumPy."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

Inputs = dict[str, Array]  # by name, in the model's order


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested tuples, lists and dicts in order, leaving out None."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name or "output", value
