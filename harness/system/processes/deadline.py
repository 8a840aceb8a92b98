"""A time past which no process is waited for, in any thread."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_end = math.inf


class OutOfTimeError(Exception):
    """It says nothing about the process that was running, so no cell is blamed."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """An earlier deadline still holds."""
    global _end
    earlier, _end = _end, min(_end, time.monotonic() + seconds)
    try:
        yield
    finally:
        _end = earlier


def left() -> float:
    """In seconds."""
    return max(0, _end - time.monotonic())
