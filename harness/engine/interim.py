"""Show the partial grid between rounds: in `grid.md`, and on a terminal with the time left."""

import time
from contextlib import suppress

from harness.engine.recorder import Recorder
from harness.report.folder import write_whole
from harness.report.grid import grid_markdown
from harness.report.screen import interim_lines
from harness.results.summary import summarise
from harness.system.progress import Progress

_SHARE_OF_TIME = 0.05  # summarising a huge matrix after every round would take more


class Interim:
    def __init__(self, recorder: Recorder, progress: Progress, columns: int) -> None:
        self._recorder, self._progress, self._columns = recorder, progress, columns
        self._next = self._since = 0.0
        self._spent = 0.0  # on rounds, since the first column's preparing says nothing of the rest
        self._column, self._left = 0, ""

    def begin_column(self) -> None:
        self._column += 1
        self._place()

    def begin_rounds(self) -> None:
        self._since = time.monotonic()

    def after_round(self, share_of_column: float) -> None:
        now = time.monotonic()
        self._spent, self._since = self._spent + now - self._since, now
        done = (self._column - 1 + share_of_column) / self._columns
        seconds = self._spent * (1 - done) / done
        left = f"{seconds / 60:.0f} min" if seconds > 100 else f"{max(5, 5 * round(seconds / 5))} s"
        self._left = f", about {left} left"
        self._place()
        if now >= self._next:
            self._draw()
            self._next = now + (time.monotonic() - now) / _SHARE_OF_TIME

    def _place(self) -> None:
        self._progress.position = f"[{self._column}/{self._columns}{self._left}] "

    def _draw(self) -> None:
        results = summarise(self._recorder.records)
        with suppress(OSError):  # the end of the run reports it
            write_whole(self._recorder.folder / "grid.md", grid_markdown(results))
        self._progress.board(lambda width: interim_lines(results, width))
