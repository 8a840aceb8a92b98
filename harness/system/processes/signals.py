"""Ctrl-Z and SIGTERM. Workers are in sessions of their own, so the terminal reaches only us."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol


class Child(Protocol):
    suspended: bool
    thread: threading.Thread  # that started it

    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def kill(self) -> None: ...


children: set[Child] = set()
_pauses = 0
_ending = False


def pauses() -> int:
    """Count this process's suspensions. A time measured across one is invalid."""
    return _pauses


@contextmanager
def handled() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, and suspend the workers too on Ctrl-Z."""
    global _ending
    _ending = False
    handlers: dict[int, Callable[..., None]] = {
        signal.SIGINT: _interrupt,
        signal.SIGTERM: _interrupt,
    }
    if sys.platform != "win32":
        handlers |= {signal.SIGHUP: _interrupt, signal.SIGTSTP: _stop, signal.SIGCONT: _count}
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    previous = {
        number: signal.signal(number, handler)
        for number, handler in handlers.items()
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def ending() -> None:
    """Ignore further interrupts, so that cleanup and saving results can finish."""
    global _ending
    _ending = True


def _interrupt(*_: object) -> None:
    if not _ending:
        ending()
        raise KeyboardInterrupt


def _count(*_: object) -> None:
    global _pauses
    _pauses += 1


def _stop(number: int, _: object) -> None:
    running = [child for child in list(children) if not child.suspended]
    for child in running:
        child.suspend()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)  # returns on `fg`
    signal.signal(number, _stop)
    _count()
    for child in running:
        child.resume()
