"""Define the errors that end a command. Bad input does so with exit code 2, before it measures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches


class BadInputError(Exception):
    """The input is wrong. Each problem is a line that says where, and what would be right."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class FailedCheckError(Exception):
    """A deployment does not answer as its cell did."""


_in_python = ContextVar("in_python", default=False)


def option(name: str) -> str:
    """Spell an option as the user writes it: `--batch-sizes`, or `batch_sizes` in Python."""
    return name.replace("-", "_") if _in_python.get() else f"--{name.replace('_', '-')}"


def has_flags() -> bool:
    return not _in_python.get()


@contextmanager
def called_from_python() -> Iterator[None]:
    token = _in_python.set(True)
    try:
        yield
    finally:
        _in_python.reset(token)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Suggest the nearest valid spelling, or list the choices when none is near."""
    known = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{known[nearest[0]]}'?"
    shown = list(known.values())
    if not shown:
        return "there are none"
    return "choose from " + ", ".join(shown[:16]) + (", ..." if len(shown) > 16 else "")


def canonical(value: object, names: Sequence[str], aliases: Mapping[str, str], what: str) -> str:
    """Resolve any letter case or alias to one of `names`. `what` names the value in errors."""
    word = str(value).strip().lower()
    word = aliases.get(word, word)
    for spelling in (word, word.replace("-", "_").replace(" ", "_")):
        if spelling in names:
            return spelling
    raise ValueError(f"unknown {what} '{value}'; {suggest(word, names)}")
