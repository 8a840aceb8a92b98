"""Implement the worker's end of the protocol: commands on stdin, JSON events on stdout."""

import json
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.protocol.failures import describe


class Channel:
    def __init__(self) -> None:
        # Runtimes print and models may read, so the protocol moves to descriptors of its own.
        self._events = os.fdopen(os.dup(1), "w", encoding="ascii")
        self._commands = os.fdopen(os.dup(0), encoding="ascii")
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.phases_ns: Counter[str] = Counter()
        self.send("started", pid=os.getpid())

    def send(self, event: str, **fields: Any) -> None:
        sys.stdout.flush()
        self._events.write("\n" + json.dumps({"event": event, **fields}) + "\n")
        self._events.flush()

    def commands(self) -> Iterator[list[str]]:
        return (line.split() for line in self._commands if line.strip())

    def announce(self, phase: str) -> None:
        """Name what comes next, so that even a crash or a hang is reported with its phase."""
        self.send("phase", name=phase)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.announce(phase)
        start = time.perf_counter_ns()
        yield
        self.phases_ns[phase] += time.perf_counter_ns() - start

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.send("error", **describe(error))
            sys.exit(1)
