"""Show progress on stderr. There is no spinner, so nothing runs in the background."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Board = Callable[[int], list[str]]  # lines, for a width


class Progress:
    """Reports progress through `show`, and is silent without it."""

    def __init__(self, show: Callable[[str, bool], None] | None = None) -> None:
        self._show = show or (lambda line, lasting: None)
        self.position = ""

    def stage(self, text: str) -> None:
        """Show the current stage. On a terminal, the next line replaces it."""
        self._show(f"{self.position}{text}", False)

    def detail(self, text: str) -> None:
        """Show a step of the current stage, on a terminal only."""

    def notice(self, text: str) -> None:
        """Show a line that is not replaced."""
        self._show(text, True)

    def board(self, board: Board) -> None:
        """Show lines above the stage, on a terminal, until others replace them."""

    def clear(self) -> None:
        self.board(lambda width: [])
        self._show("", False)


class _TerminalProgress(Progress):
    def __init__(self, size: Callable[[], tuple[int, int]]) -> None:
        super().__init__(self._draw)
        self._size, self._lines, self._drawn = size, list[str](), 0

    def detail(self, text: str) -> None:
        self.stage(text)

    def board(self, board: Board) -> None:
        width, height = self._size()
        self._lines = board(width - 1)[-max(1, height - 2) :]

    def _draw(self, line: str, lasting: bool) -> None:
        line, up = _printable(line), "\x1b[A" * self._drawn
        shown = [line, *self._lines, ""] if lasting else [*self._lines, line[: self._size()[0] - 1]]
        _write(f"\r{up}\x1b[J" + "\n".join(shown))
        self._drawn = len(self._lines)


@contextmanager
def shown(show: bool = True) -> Iterator[Progress]:
    """Show progress on stderr. Only the notices remain afterwards."""
    progress = _stderr_progress() if show else Progress()
    try:
        yield progress
    finally:
        progress.clear()


def _stderr_progress() -> Progress:
    from rich.console import Console

    console = Console(stderr=True)
    if sys.stderr.isatty() and console.is_interactive and not console.legacy_windows:
        return _TerminalProgress(lambda: console.size)
    last = ""

    def write_once(line: str, lasting: bool) -> None:
        nonlocal last
        if line and (lasting or line != last):
            _write(f"{_printable(line)}\n")
        last = line

    return Progress(write_once)


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in line)


def _write(text: str) -> None:
    with suppress(OSError, ValueError):  # a run outlives its terminal
        print(text, end="", file=sys.stderr, flush=True)
