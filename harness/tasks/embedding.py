"""Embedding: the answer is a vector, made from token states as sentence-transformers makes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from harness.tasks.regression import by_chance, rank_correlation
from harness.tasks.reranking import TOP, ndcg
from harness.tasks.task import (
    Array,
    Measures,
    Outputs,
    Row,
    Task,
    mean,
    misfit,
    named_output,
    share,
)

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / np.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


@dataclass
class Embedding(Task):
    """A sample is a text; a pair with its similarity; or a query with the passages that suit it."""

    name = "embedding"
    label_kind = "similarity"
    unchanged_from = 0.99

    pooling: list[str] = field(default_factory=lambda: ["mean"])
    # What follows pooling: "normalize", or a dense layer's file and the name of its activation.
    steps: list[Any] = field(default_factory=list)
    prompts: dict[str, str] = field(default_factory=dict)  # put before a text, by name
    default_prompt: str | None = None
    pools_prompt: bool = True
    by_dot_product: bool = False  # otherwise by the cosine
    searches: bool = False  # its samples are queries of a corpus
    corpus: Array = field(default=None, repr=False)

    def encode(self, preprocess: Any, *values: Any, prompt: str | None = None) -> list[Row]:
        """The context is the first and the last token that are pooled."""
        if not all(isinstance(value, str) for value in values):
            return [_with_span(preprocess(*values))]
        before = self.prompts.get(prompt or self.default_prompt or "", "")
        skipped = (
            sum(preprocess(before)["attention_mask"]) - 1 if before and not self.pools_prompt else 0
        )
        return [_with_span(preprocess(before + text.strip()), skipped) for text in values]

    def decode(self, outputs: list[Array], context: Any) -> Any:
        vector = outputs[0].astype(np.float32)
        if vector.ndim != 2:  # the model has pooled already
            return vector.ravel()
        states = vector[context[0] : context[1] + 1] if context else vector
        vector = np.concatenate([POOLINGS[mode](states) for mode in self.pooling])
        for step in self.steps:
            if step == "normalize":
                vector = _unit(vector)
            else:
                weight, bias = self._dense_layers[step[0]]
                vector = ACTIVATIONS[step[1]](weight @ vector + bias)
        return vector.astype(np.float32)

    @cached_property
    def _dense_layers(self) -> dict[str, tuple[Array, Array]]:
        files = {
            step[0]: np.load(self.files[step[0]]) for step in self.steps if step != "normalize"
        }
        return {name: (file["weight"], file["bias"]) for name, file in files.items()}

    def combine(self, decoded: list[Any]) -> Any:
        return np.stack(decoded)

    def answer(self, prediction: Any, *values: Any) -> Any:
        return prediction[0] if len(prediction) == 1 else prediction

    @property
    def metric(self) -> str:
        return "ndcg_at_10" if self.searches else "spearman"

    @property
    def agreement_name(self) -> str:
        return "cosine"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        position = named_output(outputs, "sentence", "last_hidden", "token_embed", "embed") or 0
        if (states := outputs[position][1]).dtype.kind != "f" or states.size < 2 * len(states):
            raise misfit(outputs[position], "is not a vector")
        if "logits" in outputs[position][0]:
            raise misfit(outputs[position], "holds scores, and no token states")
        self.outputs = [position]

    def with_corpus(self, decoded: list[Any]) -> Task:
        return replace(self, corpus=self._scaled(np.stack(decoded)))

    def _scaled(self, vectors: Array) -> Array:
        return np.nan_to_num(vectors if self.by_dot_product else _unit(vectors))

    def compare(self, prediction: Any, label: Any) -> Any:
        """A query's label lists the relevant passages, each with its number and its gain."""
        vectors = self._scaled(prediction.astype(np.float64))
        if not self.searches:
            return vectors[0] @ vectors[1], label
        gains = np.zeros(len(self.corpus))
        gains[[number for number, _ in label]] = [gain for _, gain in label]
        found = gains[np.lexsort((gains, -(self.corpus @ vectors[0])))[:TOP]]  # a tie gains nothing
        at_random = ndcg(np.full(len(found), gains.mean()), gains)
        return ndcg(found, gains), np.count_nonzero(found) / len(label), at_random

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        first, second, *rest = np.array(compared, np.float64).T
        if self.searches:
            scores = {"ndcg_at_10": mean(first, weights), "recall_at_10": mean(second, weights)}
            return Measures(scores, first, chance=mean(rest[0], weights))
        by_sample = rank_correlation(first, second, weights)
        return Measures(
            {"spearman": mean(by_sample, weights)},
            by_sample,
            pooled=True,
            chance=by_chance(weights),
        )

    def agreement(self, prediction: Any, expected: Any) -> float:
        return min(map(cosine, prediction, expected))

    def replaces_tolerance(self, labelled: bool) -> bool:
        return labelled  # a cosine does not see an error of scale


def _with_span(inputs: Any, skipped: int = 0) -> Row:
    mask = inputs.get("attention_mask") if hasattr(inputs, "get") else None
    return Row(inputs, None if mask is None else np.flatnonzero(mask)[[skipped, -1]].tolist())


def cosine(a: Array, b: Array) -> float:
    """Return the cosine of two arrays, from 0 to 1."""
    if np.array_equal(a, b):
        return 1
    with np.errstate(all="ignore"):
        a, b = (_unit(np.ravel(array).astype(np.float64)) for array in (a, b))
        return float(np.nan_to_num(a @ b).clip(0, 1))


def _unit(vectors: Array) -> Array:
    return share(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))
