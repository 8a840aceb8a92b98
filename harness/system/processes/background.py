"""Wait for something in a second thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

from harness.system.processes import signals

Answer = TypeVar("Answer")


def started(work: Callable[[], Answer]) -> tuple[Future[Answer], threading.Thread]:
    """In a thread that, unlike a pool's, cannot keep the program from ending."""
    answer: Future[Answer] = Future()

    def attempt() -> None:
        try:
            answer.set_result(work())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=[attempt], daemon=True)
    thread.start()
    return answer, thread


@contextmanager
def in_background(work: Callable[[], Answer]) -> Iterator[Callable[[], Answer]]:
    """Gives the function that waits for the answer. Leaving sooner kills the work's processes."""

    def result() -> Answer:
        while not wait([answer], 0.5).done:  # on Windows, an endless wait would miss Ctrl-C
            pass
        return answer.result()

    try:
        answer, thread = started(work)
    except RuntimeError:  # too little memory for a thread
        yield work
        return
    try:
        yield result
    finally:
        while not answer.done():
            for child in [
                process for process in list(signals.children) if process.thread is thread
            ]:
                child.kill()
            wait([answer], 0.05)
