"""Regression: the answer is a number."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.task import Array, Measures, Outputs, Task, jackknife, mean, misfit, share


@dataclass
class Regression(Task):
    name = "regression"
    label_kind = "number"
    unchanged_from = 0.99

    spread: float = 1  # the deviation of the reference's answers, which scales their agreement

    def decode(self, outputs: list[Array], context: Any) -> Any:
        return float(outputs[0].item())

    @property
    def metric(self) -> str:
        return "pearson"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        self.outputs = [position := single_number_output(outputs)]
        numbers = outputs[position][1].astype(np.float64)
        self.spread = float(numbers.std() or abs(numbers).max() or 1)

    def compare(self, prediction: Any, label: Any) -> Any:
        return prediction if np.isfinite(prediction) else 1e9, label

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        predicted, labels = np.array(compared, np.float64).T
        by_sample, errors = correlation(predicted, labels, weights), abs(predicted - labels)
        scores = {
            "pearson": mean(by_sample, weights),
            "spearman": mean(rank_correlation(predicted, labels, weights), weights),
            "mae": mean(errors, weights),
        }
        # A correlation does not see a shift or a change of scale.
        deviation = np.sqrt(mean((labels - mean(labels, weights)) ** 2, weights)) or 1
        also = "mae", 1 - errors / deviation
        return Measures(
            scores, by_sample, pooled=True, chance=by_chance(weights), also_bounded=also
        )

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(max(0, np.nan_to_num(1 - abs(prediction - expected) / self.spread)))


def single_number_output(outputs: Outputs) -> int:
    for position, (_, output) in enumerate(outputs):
        if output.size == len(output) and output.dtype.kind in "fiu":
            return position
    raise misfit(outputs[0], "is not a single number")


def correlation(a: Array, b: Array, weights: Array) -> Array:
    """Return the pseudo-values of Pearson's correlation."""

    def of_sums(sums: Array) -> Array:
        x, y, xx, yy, xy = share(sums[:, 1:], sums[:, :1]).T
        return share(xy - x * y, np.sqrt(((xx - x * x) * (yy - y * y)).clip(0)))

    a, b = ((values - values.mean()) / (values.std() or 1) for values in (a, b))
    return jackknife(of_sums, np.stack([np.ones(len(a)), a, b, a * a, b * b, a * b], 1), weights)


def rank_correlation(a: Array, b: Array, weights: Array) -> Array:
    """Return the pseudo-values of Spearman's correlation. Ties share their mean rank."""

    def ranks(values: Array) -> Array:
        groups = np.unique(values, return_inverse=True)[1]
        sizes = np.bincount(groups, weights)
        return (np.cumsum(sizes) - sizes / 2)[groups]

    return correlation(ranks(a), ranks(b), weights)


def by_chance(weights: Array) -> float:
    """Return a correlation that unrelated values of so many samples may well reach."""
    return min(0.9, 1 / len(weights) ** 0.5)
