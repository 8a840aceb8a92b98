"""Text generation: a cell is fed the reference's tokens, and its own choices are compared."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.tasks.task import Task


@dataclass
class TextGeneration(Task):
    """A prediction is the token chosen at each step, with -1 after the text's end."""

    name = "text_generation"
    label_kind = None
    is_teacher_forced = True  # since free text diverges on one near tie

    end: list[int] = field(default_factory=list)  # the tokens that end a text

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(np.mean((prediction == expected)[within_text(expected, self.end)]))

    def length(self, expected: Any) -> float:
        return int(within_text(expected, self.end).sum())


def within_text(tokens: Any, end: list[int]) -> Any:
    """Mark the steps up to a text's end. A fixed number of new tokens may go on past it."""
    ends = np.isin(tokens, end)
    return (tokens >= 0) & (np.cumsum(ends, axis=-1) - ends == 0)
