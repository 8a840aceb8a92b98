"""Classification: a sample has one class."""

import math
import re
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
    mean,
    misfit,
    named_output,
    sigmoid,
    softmax,
)

CLASS_SCORES = ("logit", "prob", "class")  # words in the name of an output that holds them
EMBEDDINGS = re.compile("embed|hidden|feature|pool", re.IGNORECASE)


@dataclass
class Classification(Task):
    name = "classification"
    label_kind = "class"

    class_axis: int = -1  # of one sample's output
    count: int | None = None  # of classes
    threshold: float | None = None  # for a binary classifier with a single value
    values: list[Any] | None = None  # by class, where the output is the class's own value

    def classes_in(self, output: Array) -> Array:
        """Read the class of a sample, or of each of its tokens or pixels."""
        if output.dtype.kind != "f":
            return output
        if self.threshold is not None:
            return (output > self.threshold).astype(np.int8)
        return output.argmax(self.class_axis).astype(
            np.min_scalar_type(-output.shape[self.class_axis])
        )

    def decode(self, outputs: list[Array], context: Any) -> Any:
        value = self.classes_in(np.asarray(outputs[0])).item()
        if self.values:
            return self.values.index(value)
        return [int(value), outputs[0].item()] if self.threshold is not None else int(value)

    def answer(self, prediction: Any, *values: Any) -> Any:
        if isinstance(prediction, list):  # a single probability or logit is returned as it is
            return prediction[1]
        names = self.values or self.classes
        return names[prediction] if 0 <= prediction < len(names) else prediction

    def details(self, outputs: list[Array]) -> dict[str, Any]:
        scores = np.ravel(outputs[0])
        if scores.dtype.kind != "f":
            return {}
        if self.threshold is not None:
            positive = float(scores[0] if self.threshold else sigmoid(scores[0]))
            scores = np.array([1 - positive, positive])
        elif not are_probabilities(scores):
            scores = softmax(scores)
        return {"scores": self.by_class(scores)}

    @property
    def metric(self) -> str:
        return "accuracy"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        labels = list(labels or [])
        needed = (
            np.size(label) if np.size(label) > 1 else 1 + int(np.max(label)) for label in labels
        )
        position = class_output(outputs, len(self.classes) or max(needed, default=0))
        output, self.outputs = outputs[position][1], [position]
        shape = output.shape[1:]
        if math.prod(shape) != max(shape, default=1):
            raise misfit(outputs[position], "has no one score for each class")
        if output.dtype.kind != "f":
            if math.prod(shape) > 1 or not (self.values or output.dtype.kind in "iub"):
                raise misfit(outputs[position], "is not a class's number")
            self.count = len(self.values) if self.values else None
            return
        self.values = None
        self.read_classes_from(outputs[position], axis=int(np.argmax(shape)) if shape else 0)
        for label in labels:
            if np.size(label) > 1 and (np.size(label), np.sum(label)) != (self.count, 1):
                raise misfit(outputs[position], "does not fit labels that are not one-hot")

    def read_classes_from(self, output: tuple[str, Array], axis: int | None) -> None:
        """With no `axis`, or one of size 1, the output is a probability or a logit of class 1."""
        name, scores = output
        size = 1 if axis is None else (*scores.shape[1:], 1)[axis]
        if axis is not None and size > 1:
            self.class_axis, self.count = axis, size
        else:
            is_logit = "logit" in name.lower() or scores.min() < 0 or scores.max() > 1
            self.threshold, self.count = 0 if is_logit else 0.5, 2

    def class_count(self) -> int | None:
        return self.count

    def compare(self, prediction: Any, label: Any) -> Any:
        number = int(np.argmax(label) if np.size(label) > 1 else np.ravel(label)[0])
        return self.as_label(prediction), number

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        classes, numbers = np.unique(compared, return_inverse=True)
        predicted, labels = numbers.reshape(-1, 2).T
        right = 1.0 * (predicted == labels)
        sums = [(labels, right * weights), (predicted, weights), (labels, weights)]
        counts = np.stack([np.bincount(*pair, len(classes)) for pair in sums], axis=1)
        scores = {"accuracy": mean(right, weights), "macro_f1": float(f1_of(counts).mean())}
        chance = counts[:, 1] @ counts[:, 2] / weights.sum() ** 2
        if np.count_nonzero(counts[:, 2]) == 1:  # no shuffle of such labels would change anything
            chance = 1 / (self.count or 2)
        return Measures(scores, right, chance=float(chance))

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(self.as_label(prediction) == self.as_label(expected))

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        predicted, number = self.compare(prediction, label)
        return {number: (predicted == number, 1)}

    def as_label(self, expected: Any) -> Any:
        return expected[0] if isinstance(expected, list) else expected

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return True


def class_output(outputs: Outputs, classes: int = 0) -> int:
    """Find the output that tells the class: by its name, or as the narrowest for so many classes.

    One that is the class itself comes first, since its values may not count from 0.
    """
    names = [name.lower() for name, _ in outputs]
    labels = [at for at, name in enumerate(names) if name in ("label", "output_label")]
    if (named := labels[0] if labels else named_output(outputs, *CLASS_SCORES)) is not None:
        return named
    others = [at for at, name in enumerate(names) if not EMBEDDINGS.search(name)] or [0]
    widths = {at: math.prod(outputs[at][1].shape[1:]) for at in others}
    wide_enough = [at for at in others if widths[at] >= classes > 0]
    return min(wide_enough, key=widths.__getitem__, default=others[0])


def are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=1e-2))
