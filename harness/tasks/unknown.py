"""A model whose task is unknown: its outputs are compared, and deployed as they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.embedding import cosine
from harness.tasks.task import Array, Recalls, Task


@dataclass
class Unknown(Task):
    """One output is judged by its cosine or, if it may hold scores, by where its largest lies."""

    name = "unknown"
    label_kind = None

    by_largest: bool = False
    axis: int | None = None  # along which the largest is sought; None where it holds integers
    is_named_as_scores: bool = False
    channels: tuple[int, list[list[int]]] | None = None  # an axis, and its indices by their scale

    def __post_init__(self) -> None:
        self.unchanged_from = 1 if self.by_largest else 0.99

    def decode(self, outputs: list[Array], context: Any) -> Any:
        output = np.asarray(outputs[0])
        if not self.by_largest:
            return output.astype(np.float32)
        return np.asarray(output if self.axis is None else output.argmax(self.axis), np.int32)

    @property
    def agreement_name(self) -> str:
        return "agreement" if self.by_largest else "cosine"

    def agreement(self, prediction: Any, expected: Any) -> float:
        if prediction.shape != expected.shape:
            return 0
        if self.by_largest:
            return float(np.mean(prediction == expected))
        if not self.channels:
            return cosine(prediction, expected)
        axis, groups = self.channels  # or boxes in pixels would hide the scores beside them
        return min(cosine(prediction.take(g, axis), expected.take(g, axis)) for g in groups)

    def length(self, expected: Any) -> float:
        return int(expected.size) if self.by_largest else 1

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        if not self.by_largest or prediction.shape != label.shape:
            return {}
        values, counts = np.unique(label, return_counts=True)
        found = dict(zip(*np.unique(label[prediction == label], return_counts=True), strict=True))
        return {int(v): (found.get(v, 0), n) for v, n in zip(values, counts, strict=True) if v >= 0}

    def replaces_tolerance(self, labelled: bool) -> bool:
        return self.by_largest and (self.is_named_as_scores or self.axis is None)

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return self.by_largest
