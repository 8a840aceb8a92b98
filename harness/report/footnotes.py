"""Numbered footnotes. A warning that many cells carry gets one, with the range of its figures."""

import re

_MEASURED = re.compile(r"((?:noisy|busy_machine|not_settled|memory_growth): \D+)([\d.]+)(.*)")


class Footnotes:
    def __init__(self) -> None:
        # By the text before and after the figure: the mark, and the figures seen.
        self._notes: dict[tuple[str, str], tuple[str, set[str]]] = {}

    def mark(self, text: str) -> str:
        found = _MEASURED.fullmatch(text)
        before, figure, after = found.groups() if found else (text, "", "")
        new: tuple[str, set[str]] = f"[{len(self._notes) + 1}]", set()
        mark, figures = self._notes.setdefault((before, after), new)
        if figure:
            figures.add(figure)
        return mark

    def items(self) -> list[tuple[str, str]]:
        return [
            (mark, before + _span(figures) + after)
            for (before, after), (mark, figures) in self._notes.items()
        ]


def _span(figures: set[str]) -> str:
    ordered = sorted(figures, key=float)
    return "-".join(dict.fromkeys(ordered[:1] + ordered[-1:]))
