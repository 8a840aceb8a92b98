"""Multi-label classification: a sample has any number of classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.task import (
    Array,
    Measures,
    Outputs,
    Recalls,
    Task,
    f1_of,
    jackknife,
    mean,
    misfit,
    named_output,
    sigmoid,
)


@dataclass
class MultiLabel(Task):
    """A prediction, like a label, lists the numbers of the classes that are present."""

    name = "multi_label"
    label_kind = "classes"

    count: int = 0  # of classes
    threshold: float = 0  # 0 for logits, and 0.5 for probabilities

    def decode(self, outputs: list[Array], context: Any) -> Any:
        return np.flatnonzero(outputs[0] > self.threshold).tolist()

    def answer(self, prediction: Any, *values: Any) -> Any:
        return [self.class_name(number) if self.classes else number for number in prediction]

    def details(self, outputs: list[Array]) -> dict[str, Any]:
        scores = np.ravel(outputs[0] if self.threshold else sigmoid(outputs[0]))
        return {"scores": self.by_class(scores)}

    @property
    def metric(self) -> str:
        return "f1"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        self.outputs = [position := named_output(outputs, "logit", "prob") or 0]
        name, scores = outputs[position]
        if scores.ndim != 2:
            raise misfit(outputs[position], "has no one score for each class")
        is_logit = "logit" in name.lower() or scores.min() < 0 or scores.max() > 1
        self.count, self.threshold = scores.shape[1], 0 if is_logit else 0.5
        if any(
            isinstance(flags, np.ndarray) and flags.size != self.count for flags in labels or []
        ):
            raise misfit(outputs[position], "has another number of classes than the labels")

    def class_count(self) -> int | None:
        return self.count

    def compare(self, prediction: Any, label: Any) -> Any:
        flags = np.zeros((2, self.count), bool)
        flags[0, prediction] = flags[1, _present(label)] = True
        return flags

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        predicted, labels = np.stack(compared, axis=1)
        counts = np.stack([flags.sum(1) for flags in (predicted & labels, predicted, labels)], 1)
        by_sample = jackknife(f1_of, counts, weights)
        scores = {
            "f1": mean(by_sample, weights),
            "accuracy": mean((predicted == labels).mean(1), weights),
        }
        by_chance = (weights @ predicted) @ (weights @ labels) / weights.sum()
        chance = f1_of(np.array([by_chance, *(weights @ counts)[1:]]))
        return Measures(scores, by_sample, pooled=True, chance=float(chance))

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        return {number: (number in prediction, 1) for number in _present(label)}

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return not labelled


def _present(label: Any) -> list[int]:
    """An array has a flag for each class."""
    return np.flatnonzero(label).tolist() if isinstance(label, np.ndarray) else list(label)
