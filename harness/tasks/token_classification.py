"""Token classification: each word has a tag, and tags such as B-PER and I-PER mark entities."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from harness.tasks.task import (
    Array,
    Measures,
    Outputs,
    Recalls,
    Row,
    Task,
    f1_of,
    jackknife,
    mean,
    misfit,
    named_output,
    share,
    softmax,
)

_TAG = re.compile(r"([BIESLU])-(.+)")
_IGNORED_TAG = 255


@dataclass
class TokenClassification(Task):
    """A prediction lists for each word its number, class, probability, start and end."""

    name = "token_classification"
    label_kind = "tags"

    count: int = 0  # of classes

    def encode(self, preprocess: Callable[..., Any], *values: Any) -> list[Row]:
        """A text is a string or a list of words. One that is too long takes several rows."""
        if not hasattr(preprocess, "windows"):  # every position then counts as a word
            return [Row(preprocess(*values))]
        words = None if isinstance(values[0], str) else values[0]
        text = values[0] if words is None else " ".join(words)
        ends = list(accumulate(len(word) + 1 for word in words or []))
        windows, by_word = preprocess.windows(text), dict[int, list[int]]()
        contexts: list[list[list[int]]] = [[] for _ in windows]
        for context, (_, tokens) in zip(contexts, windows, strict=True):
            for position, (word, (start, end)) in enumerate(
                zip(tokens.word_ids, tokens.offsets, strict=True)
            ):
                if word is None or not text[start:end].strip():
                    continue
                word = word if words is None else bisect_right(ends, end - 1)
                if word not in by_word:  # its first piece speaks for it
                    context.append(by_word.setdefault(word, [word, position, start, end]))
                by_word[word][3] = end
        return [
            Row(inputs, context) for (inputs, _), context in zip(windows, contexts, strict=True)
        ]

    def decode(self, outputs: list[Array], context: Any) -> Any:
        probabilities = softmax(outputs[0])
        best = probabilities.argmax(axis=1)
        words = [[at, at, at, at + 1] for at in range(len(best))] if context is None else context
        return [
            [word, int(best[at]), float(probabilities[at, best[at]]), start, end]
            for word, at, start, end in words
        ]

    def combine(self, decoded: list[Any]) -> Any:
        return [word for row in decoded for word in row]

    def answer(self, prediction: Any, *values: Any) -> Any:
        tags = [word[1] for word in prediction]
        if not isinstance(values[0], str | list):  # arrays have no text to point into
            return [self.class_name(tag) if self.classes else tag for tag in tags]
        text, entities = values[0] if isinstance(values[0], str) else " ".join(values[0]), []
        for first, last, label in self._entities(tags):
            end = prediction[last][4]
            start = end - len(text[prediction[first][3] : end].lstrip())
            score = float(np.mean([word[2] for word in prediction[first : last + 1]]))
            entities.append(
                {
                    "text": text[start:end],
                    "label": label,
                    "start": start,
                    "end": end,
                    "score": score,
                }
            )
        return entities

    def _entities(self, tags: list[int]) -> list[tuple[int, int, str]]:
        """List each entity's first word, last word and type, as CoNLL's evaluation reads tags."""
        entities: list[tuple[int, int, str]] = []
        open_type = None
        for at, tag in enumerate(tags):
            name = self.class_name(tag) if tag >= 0 else "O"
            prefix, kind = found.groups() if (found := _TAG.fullmatch(name)) else ("S", name)
            if prefix in "IEL" and kind == open_type:
                entities[-1] = entities[-1][0], at, kind
            elif name != "O":
                entities.append((at, at, kind))
            open_type = kind if prefix in "BI" else None
        return entities

    @property
    def metric(self) -> str:
        return "f1" if any(map(_TAG.fullmatch, self.classes)) else "accuracy"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        self.outputs = [position := named_output(outputs, "logit", "prob") or 0]
        if (scores := outputs[position][1]).ndim != 3 or scores.dtype.kind != "f":
            raise misfit(outputs[position], "has no score for each token and class")
        self.count = scores.shape[2]

    def class_count(self) -> int | None:
        return self.count

    def _tags(self, prediction: Any, label: Any) -> tuple[list[int], list[int]]:
        """Pair the tags of the words that have a label. A word with no token has the tag -1."""
        predicted = {word[0]: word[1] for word in prediction}
        ignored = _IGNORED_TAG if self.count <= _IGNORED_TAG else -1
        words = [at for at, tag in enumerate(label) if tag >= 0 and tag != ignored]
        return [predicted.get(at, -1) for at in words], [int(label[at]) for at in words]

    def compare(self, prediction: Any, label: Any) -> Any:
        predicted, tags = self._tags(prediction, label)
        ours, theirs = set(self._entities(predicted)), set(self._entities(tags))
        return [len(ours & theirs), len(ours), len(theirs)], predicted, tags

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        words = np.array([len(tags) for *_, tags in compared])
        right = share(np.array([np.sum(np.equal(*pair)) for _, *pair in compared]), words)
        scores = {"accuracy": float(share(right @ (words * weights), words @ weights))}
        if self.metric == "f1":
            by_sample = jackknife(f1_of, np.array([counts for counts, *_ in compared]), weights)
            return Measures(
                {"f1": mean(by_sample, weights), **scores}, by_sample, pooled=True, chance=0.05
            )
        ours, theirs = (
            np.bincount(
                [1 + tag for row in compared for tag in row[side]], minlength=self.count + 1
            )
            for side in (1, 2)
        )
        return Measures(scores, right, words, chance=float(share(ours @ theirs, words.sum() ** 2)))

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(self.as_label(prediction) == self.as_label(expected))

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        recalls: Recalls = {}
        for predicted, tag in zip(*self._tags(prediction, label), strict=True):
            found, count = recalls.get(tag, (0, 0))
            recalls[tag] = found + (predicted == tag), count + 1
        return recalls

    def as_label(self, expected: Any) -> Any:
        tags = {word[0]: word[1] for word in expected}
        return [tags.get(at, -1) for at in range(1 + max(tags, default=-1))]

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return not labelled
