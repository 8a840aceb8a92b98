"""Bad input: what ends a command with exit code 2, before anything is measured."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInputError(Exception):
    """One or more problems, each a line that says where it is and what would be right."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest valid spelling, or the choices when none is near."""
    known = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{known[nearest[0]]}'?"
    shown = list(known.values())
    if not shown:
        return "there are none"
    return "choose from " + ", ".join(shown[:16]) + (", ..." if len(shown) > 16 else "")
