"""Numbered footnotes. A warning that many cells carry gets one, with the range of its figures."""

from harness.results.records import CellWarning


class Footnotes:
    def __init__(self) -> None:
        self._notes: dict[str, tuple[str, set[str]]] = {}  # by text: its mark, and the figures seen

    def mark(self, text: str, figure: str | None = None) -> str:
        """The mark of a footnote, which is added if it is new. A figure goes where {} stands."""
        mark, figures = self._notes.setdefault(text, (f"[{len(self._notes) + 1}]", set()))
        if figure:
            figures.add(figure)
        return mark

    def mark_warning(self, warning: CellWarning) -> str:
        text = f"{warning.code}: {warning.template or warning.message}; {warning.remedy}"
        return self.mark(text, warning.figure)

    def items(self) -> list[tuple[str, str]]:
        return [
            (mark, text.format(_span(figures)) if figures else text)
            for text, (mark, figures) in self._notes.items()
        ]


def _span(figures: set[str]) -> str:
    ordered = sorted(figures, key=float)
    return "-".join(dict.fromkeys(ordered[:1] + ordered[-1:]))
