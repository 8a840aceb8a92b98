"""Export what a third-party runtime needs, as docs/plugins.md describes.

These names are public, and need only the standard library.
"""

from harness.protocol.backend import Backend, Device, EngineBackend, ReadBack
from harness.protocol.engine import Decoder, Engine
from harness.protocol.failures import UnavailableError, UnsupportedError
from harness.protocol.job import Job
from harness.protocol.runtime import (
    CellSpec,
    Conversion,
    Converted,
    EngineRuntime,
    Runtime,
    SearchFacts,
    SearchSpace,
    Variant,
)

__all__ = [
    "Backend", "CellSpec", "Conversion", "Converted", "Decoder", "Device", "Engine",
    "EngineBackend", "EngineRuntime", "Job", "ReadBack", "Runtime", "SearchFacts", "SearchSpace",
    "UnavailableError", "UnsupportedError", "Variant",
]  # fmt: skip
