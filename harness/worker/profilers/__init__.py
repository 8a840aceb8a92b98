"""A file a runtime that has a profiler, named after it, that defines `PROFILER`."""

import importlib

from harness.worker.profilers.base import Profiler


def load_profiler(runtime: str) -> type[Profiler]:
    profiler: type[Profiler] = importlib.import_module(f"{__name__}.{runtime}").PROFILER
    return profiler
