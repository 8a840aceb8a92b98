"""Which way of running my model should I deploy on this hardware?

The names in `__all__` are the public API. Everything else may change between releases.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import load, measure, measure_model, pick, tune
    from harness.errors import BadInputError
    from harness.results.cells import Cell, Recommendation, Results

__version__ = "0.4.0"
__all__ = [
    "BadInputError",
    "Cell",
    "Recommendation",
    "Results",
    "load",
    "measure",
    "measure_model",
    "pick",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    from harness import api

    return getattr(api, name)
