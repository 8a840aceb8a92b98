"""Reranking: the model scores a query with each of its passages, and the order is judged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.regression import single_number_output
from harness.tasks.task import Array, Measures, Outputs, Row, Task, mean

TOP = 10
_DISCOUNTS = 1 / np.log2(np.arange(TOP) + 2)


@dataclass
class Reranking(Task):
    """A sample is a query with its passages, and its label lists their relevance."""

    name = "reranking"
    label_kind = "relevance"

    threshold: float = 0  # above which a pair counts as relevant, for `accuracy`

    def encode(self, preprocess: Callable[..., Any], *values: Any) -> list[Row]:
        if len(values) != 2:
            raise ValueError("reranking takes a query and a passage")
        query, passages = values
        return [
            Row(preprocess(query, p))
            for p in ([passages] if isinstance(passages, str) else passages)
        ]

    def decode(self, outputs: list[Array], context: Any) -> Any:
        """Of two classes, the second is the relevant one."""
        scores = np.ravel(outputs[0]).tolist()
        return float(scores[1] - scores[0] if scores[1:] else scores[0])

    def combine(self, decoded: list[Any]) -> Any:
        return decoded

    def answer(self, prediction: Any, *values: Any) -> Any:
        return prediction[0] if isinstance(values[1], str) else prediction

    @property
    def metric(self) -> str:
        return "ndcg_at_10"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        if outputs[0][1].shape[1:] != (2,):
            self.outputs = [position := single_number_output(outputs)]
            name, scores = outputs[position]
            is_logit = "logit" in name.lower() or scores.min() < 0 or scores.max() > 1
            self.threshold = 0 if is_logit else 0.5

    def compare(self, prediction: Any, label: Any) -> Any:
        scores, gains = np.nan_to_num(prediction), np.clip(label, 0, None).astype(np.float64)
        # Tied passages share their gains, or equal scores would profit from the file's order.
        ties = np.unique(-scores, return_inverse=True)[1]
        ranked = np.sort(ties)
        shared = (np.bincount(ties, gains) / np.bincount(ties))[ranked]
        by_worst_order = gains[np.lexsort((gains, -scores))]
        ranks = 1 + np.flatnonzero(by_worst_order[:TOP])
        return (
            ndcg(shared, gains),
            1 / ranks[0] if ranks.size else 0,
            ndcg(np.full(len(gains), gains.mean()), gains),
            np.sum((scores > self.threshold) == (gains > 0)),
            len(gains),
            gains.any(),
        )

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        by_query, reciprocal_ranks, at_random, right, pairs, judged = np.array(
            compared, np.float64
        ).T
        counted = weights * judged + 1e-12  # a query with no relevant passage has no right order
        scores = {
            "ndcg_at_10": mean(by_query, counted),
            "mrr": mean(reciprocal_ranks, counted),
            "accuracy": float(right @ weights / (pairs @ weights)),
        }
        return Measures(scores, by_query, judged, chance=mean(at_random, counted))

    def agreement(self, prediction: Any, expected: Any) -> float:
        """Two rankings agree where they put the same passage first."""
        return float(np.array_equal(*(np.equal(s, max(s)) for s in (prediction, expected))))

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return not labelled


def ndcg(ranked_gains: Array, all_gains: Array) -> float:
    """Compute nDCG over the first ten, with linear gains as in trec_eval and scikit-learn."""

    def discounted(gains: Array) -> float:
        return float(gains[:TOP] @ _DISCOUNTS[: len(gains)])

    ideal = discounted(np.sort(all_gains)[::-1])
    return discounted(ranked_gains) / ideal if ideal else 0
