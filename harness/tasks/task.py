"""A task says how a sample becomes inputs, how outputs become an answer, and how that is scored.

A deployment script holds a copy of its task's module, with those that it imports. So they need only
NumPy at the top, and their private names must differ.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

Array = Any
Outputs = list[tuple[str, Array]]  # each with its name, and with a row for each of some samples
Recalls = dict[int, tuple[float, float]]  # by class: how many were found, and how many there are


class Row(NamedTuple):
    """One row of a batch. A sample may need several, as a long text needs several windows."""

    inputs: Any  # as a preprocessor returns them
    context: Any = None  # what `decode` must know of it, as JSON


class Measures(NamedTuple):
    """The scores of one set of answers."""

    scores: dict[str, float]  # by name; it holds the task's `metric`
    by_sample: Array  # whose weighted mean is that metric, or 1 less it where lower is better
    length: Array = None  # each sample's weight in that mean, such as its number of words
    pooled: bool = False  # the metric is no mean, and `by_sample` are its jackknife pseudo-values
    chance: float | None = None  # what the metric would be for answers that ignore the labels
    also_bounded: tuple[str, Array] | None = None  # a second metric, with its values by sample


@dataclass
class Task:
    """Its fields are its settings. `classes` and `files` are not stored with them."""

    name: ClassVar[str]
    label_kind: ClassVar[str | None]  # what it needs of the data: see data/labels.py
    # A cell is fed the tokens of the reference's prediction, which also stands in for a label.
    is_teacher_forced = False
    unchanged_from = 1.0  # the agreement at which two answers count as the same

    classes: list[str] = field(default_factory=list)
    files: Mapping[str, Path] = field(default_factory=dict)  # of its preprocessor, by name
    outputs: list[int] | None = field(default_factory=lambda: [0])  # that it reads; None for all

    # From a sample to its answer.

    def encode(self, preprocess: Callable[..., Any], *values: Any) -> list[Row]:
        """Turn a sample's texts, picture, sound or arrays into rows of inputs."""
        return [Row(preprocess(*values))]

    def rows_of(self, outputs: list[Array], size: int) -> list[list[Array]]:
        """Split the outputs of a batch by row. One that has no row for each stays whole."""
        return [[o[row] if o.shape[:1] == (size,) else o for o in outputs] for row in range(size)]

    def decode(self, outputs: list[Array], context: Any) -> Any:
        """Reduce one row's outputs to what matters of them, as an array or as JSON."""
        return outputs[0]

    def combine(self, decoded: list[Any]) -> Any:
        """Make a sample's prediction from its decoded rows."""
        return decoded[0]

    def answer(self, prediction: Any, *values: Any) -> Any:
        """Put a prediction in the form that a deployment returns."""
        return prediction

    def details(self, outputs: list[Array]) -> dict[str, Any]:
        """Return what `--json` prints beside the answer."""
        return {}

    def by_class(self, scores: Array) -> dict[str, float]:
        """Name scores, the highest first. Of classes that share a name, the higher one counts."""
        named: dict[str, float] = {}
        for number in np.argsort(-scores, kind="stable").tolist():
            named.setdefault(self.class_name(number), float(scores[number]))
        return named

    # Scoring.

    @property
    def metric(self) -> str:
        """Name the score that `max_drop` bounds, where there are labels."""
        raise NotImplementedError

    @property
    def agreement_name(self) -> str:
        """Name the score that `max_drop` bounds, where there are none."""
        return "agreement"

    def request_options(self, samples: int) -> dict[str, int]:
        """Return what a worker's client must know to give outputs for so many samples."""
        return {}

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        """Complete the settings from the reference's outputs. Raise ValueError if they misfit."""

    def with_corpus(self, decoded: list[Any]) -> "Task":
        """Return the task with the decoded rows that all samples share."""
        return self

    def compare(self, prediction: Any, label: Any) -> Any:
        """Return whatever `measure` needs of one sample."""
        raise NotImplementedError

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        """Compute the scores. `weights` say how often each sample occurs."""
        raise NotImplementedError

    def agreement(self, prediction: Any, expected: Any) -> float:
        """Say how alike a prediction and the reference's are, where 1 is the same."""
        return float(np.array_equal(prediction, expected))

    def length(self, expected: Any) -> float:
        """Return a sample's weight in the mean agreement."""
        return 1

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        return {}

    def as_label(self, expected: Any) -> Any:
        """Return the label that the reference's prediction stands for."""
        return expected

    def class_name(self, number: int) -> str:
        return self.classes[number] if number < len(self.classes) else str(number)

    def class_count(self) -> int | None:
        """Return how many classes the model has, once it is fitted."""
        return None

    def replaces_tolerance(self, labelled: bool) -> bool:
        """Say whether its scores see all that matters of the outputs that it reads."""
        return True

    def is_right_or_wrong(self, labelled: bool) -> bool:
        """Say whether a sample can only score 0 or 1."""
        return False


def named_output(outputs: Outputs, *words: str) -> int | None:
    """Find the first output whose name holds one of the words, the earlier words first."""
    names = [name.lower() for name, _ in outputs]
    return next((at for word in words for at, name in enumerate(names) if word in name), None)


def misfit(output: tuple[str, Array], problem: str) -> ValueError:
    return ValueError(f"the output {output[0]} {list(output[1].shape[1:])} {problem}")


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits.astype(np.float32) - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return (1 + np.tanh(np.asarray(logits, np.float64) / 2)) / 2


def share(part: Array, whole: Array, if_none: float = 0) -> Array:
    """Divide elementwise, giving `if_none` where the whole is zero."""
    return np.where(whole > 1e-12, part / np.maximum(whole, 1e-12), if_none)


def mean(values: Sequence[float], weights: Array) -> float:
    return float(np.average(values, weights=weights))


def jackknife(metric: Callable[[Array], Array], counts: Array, weights: Array) -> Array:
    """Give the pseudo-values of a metric that is a function of counts summed over the samples.

    `counts` has a row for each sample, and `metric` takes rows of sums.
    """
    weighted = np.asarray(counts, np.float64) * weights[:, None]
    total = weighted.sum(axis=0, keepdims=True)
    return pseudo_values(float(metric(total)[0]), metric(total - weighted), weights)


def pseudo_values(whole: float, without_each: Array, weights: Array) -> Array:
    """Give each sample's effect on a metric, as values whose weighted mean is that metric."""
    effects = (weights.sum() / weights - 1) * (whole - without_each)
    return whole + effects - np.average(effects, weights=weights)


def f1_of(counts: Array) -> Array:
    """Compute F1 from rows of (right, predicted, labelled)."""
    return share(2 * counts[..., 0], counts[..., 1] + counts[..., 2])
