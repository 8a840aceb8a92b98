"""Text generation: a cell is fed the reference's tokens, and its own choices are compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.task import Task


@dataclass
class TextGeneration(Task):
    """A prediction is the token chosen at each step, with -1 after the text's end."""

    name = "text_generation"
    label_kind = None
    is_teacher_forced = True  # since free text diverges on one near tie

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(np.mean((prediction == expected)[expected >= 0]))

    def length(self, expected: Any) -> float:
        return int(np.sum(expected >= 0))
