"""A time past which no process is waited for. Threads get it with a copy of the context."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end = ContextVar("deadline", default=math.inf)
_pauses: list[list[float]] = []  # the start and the end of each


class OutOfTimeError(Exception):
    """It says nothing about the process that was running, so no cell is blamed."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """An earlier deadline still holds."""
    token = _end.set(min(_end.get(), _now() + seconds))
    try:
        yield
    finally:
        _end.reset(token)


def left() -> float:
    """In seconds."""
    return max(0, _end.get() - _now())


@contextmanager
def paused() -> Iterator[None]:
    """Stop the clock of every deadline."""
    _pauses.append(pause := [time.monotonic(), math.inf])
    try:
        yield
    finally:
        pause[1] = time.monotonic()


def _now() -> float:
    now = time.monotonic()
    return now - sum(min(end, now) - start for start, end in _pauses)
