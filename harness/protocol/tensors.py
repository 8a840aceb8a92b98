"""Name the type of tensors in memory, which are NumPy arrays, without importing NumPy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

Inputs = dict[str, Array]  # by name, in the model's order
