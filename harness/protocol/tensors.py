"""Tensors in memory. They are NumPy arrays, but naming them takes no NumPy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

Inputs = dict[str, Array]  # by name, in the model's order
