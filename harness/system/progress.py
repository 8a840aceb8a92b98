"""What is happening and what is left, on stderr. Nothing here runs by itself: no spinner."""

import sys
from collections.abc import Callable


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

    def clear(self) -> None:
        self._show("", False)


def on_stderr() -> Progress:
    from rich.console import Console

    console = Console(stderr=True)

    def show(line: str, lasting: bool) -> None:
        line = "".join(letter if letter.isprintable() else " " for letter in line)
        if not (sys.stderr.isatty() and console.is_interactive and not console.legacy_windows):
            if line:
                print(line, file=sys.stderr, flush=True)
            return
        text = f"{line}\n" if lasting else line[: console.width - 1]
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    return Progress(show)
