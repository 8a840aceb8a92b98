"""A time past which no process is waited for. Threads get it with a copy of the context."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """It says nothing about the process that was running, so no cell is blamed."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """An earlier deadline still holds."""
    token = _end.set(min(_end.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _end.reset(token)


def left() -> float:
    """In seconds."""
    return max(0, _end.get() - time.monotonic())
