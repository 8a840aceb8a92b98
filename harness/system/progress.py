"""What is happening and what is left, on stderr. Nothing here runs by itself: no spinner."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Board = Callable[[int], list[str]]  # lines, for a width


class Progress:
    """Silent unless given somewhere to show lines."""

    def __init__(self, show: Callable[[str, bool], None] | None = None) -> None:
        self._show = show or (lambda line, lasting: None)
        self.position = ""

    def stage(self, text: str) -> None:
        """On a terminal, the next line replaces this one."""
        self._show(f"{self.position}{text}", False)

    def notice(self, text: str) -> None:
        """A line that stays."""
        self._show(text, True)

    def board(self, board: Board) -> None:
        """On a terminal, these lines stay above the stage until others replace them."""

    def clear(self) -> None:
        self.board(lambda width: [])
        self._show("", False)


class _OnTerminal(Progress):
    def __init__(self, size: Callable[[], tuple[int, int]]) -> None:
        super().__init__(self._draw)
        self._size, self._lines, self._drawn = size, list[str](), 0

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
    """On stderr. Only the notices stay afterwards."""
    progress = _on_stderr() if show else Progress()
    try:
        yield progress
    finally:
        progress.clear()


def _on_stderr() -> Progress:
    from rich.console import Console

    console = Console(stderr=True)
    if sys.stderr.isatty() and console.is_interactive and not console.legacy_windows:
        return _OnTerminal(lambda: console.size)
    return Progress(lambda line, lasting: _write(f"{_printable(line)}\n" if line else ""))


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in line)


def _write(text: str) -> None:
    with suppress(OSError, ValueError):  # a run outlives its terminal
        print(text, end="", file=sys.stderr, flush=True)
