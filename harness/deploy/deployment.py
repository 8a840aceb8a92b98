"""Describe one cell as it is to be deployed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.build.cells import PreparedCell, PreparedColumn
from harness.errors import BadInputError
from harness.quality.records import TOLERANCES, Check
from harness.tasks.catalog import TaskSpec
from harness.worker.sketches import Sketch


class NotDeployableError(BadInputError):
    """No deployment can be written for such a cell, on any machine."""


@dataclass(frozen=True)
class Deployment:
    column: PreparedColumn
    cell: PreparedCell
    task: TaskSpec | None  # where the model has data
    check: Check  # of the cell's outputs
    sketches: Mapping[str, Sketch]  # of those outputs, as in the journal's Trial
    id: str = ""  # of the cell's last trial
    figure: str = ""  # that was measured, in words
    rate: float | None = None  # that was given, or that `rate: max` found
    packages: Sequence[str | Path] = field(default_factory=list)  # of the target
    index: str | None = None

    @property
    def tolerance(self) -> float:
        """Return how far two right runs may differ: each may be off by the cell's own error."""
        if self.check.error is None:
            return self.check.tolerance or TOLERANCES.get(self.cell.precision, TOLERANCES["fp16"])
        return max(TOLERANCES["fp32"], 2 * self.check.error)

    @property
    def takes(self) -> str:
        """Return the kind of its samples."""
        if preprocessing := self.column.answering.preprocessing:
            return preprocessing.takes
        return "text" if self.column.workload.uses_decoder else "arrays"

    @property
    def value_count(self) -> int | None:
        """Return how many values a sample has. Any number of texts can be embedded."""
        if self.task and self.task.name == "embedding" and self.takes == "text":
            return None
        requests = self.column.answering.requests
        return requests.value_count if requests else 1

    @property
    def sample_in_words(self) -> str:
        if self.takes == "text" and not self.column.workload.uses_decoder:
            return {1: "a text", None: "one or more texts"}.get(self.value_count, "a pair of texts")
        return {
            "text": "a prompt",
            "image": "a picture's file",
            "audio": "a sound's file",
            "arrays": "an .npy file, or an .npz file with an array for each input",
        }[self.takes]
