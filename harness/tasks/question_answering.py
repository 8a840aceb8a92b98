"""Extractive question answering: the answer is a span of a context, scored as in SQuAD."""

import re
import string
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.tasks.task import Array, Measures, Outputs, Row, Task, mean, misfit, named_output

_WINDOW, _OVERLAP, _LONGEST_QUESTION, _LONGEST_ANSWER = 384, 128, 64, 30  # in tokens


@dataclass
class QuestionAnswering(Task):
    name = "question_answering"
    label_kind = "answers"

    outputs: list[int] | None = field(default_factory=lambda: [0, 1])  # the start's, and the end's
    may_abstain: bool = False  # some questions have no answer, as in SQuAD 2.0

    def encode(self, preprocess: Any, *values: Any) -> list[Row]:
        """Cover the context with overlapping windows, each after the question."""
        if len(values) != 2 or not hasattr(preprocess, "windows"):
            raise ValueError("question answering takes a question and its context, as texts")
        question, context = values
        length = min(_WINDOW, preprocess.limit)
        question = preprocess.cut(question.lstrip(), min(_LONGEST_QUESTION, length // 3))
        rows = []
        for inputs, tokens in preprocess.windows(
            question, context, length=length, overlap=min(_OVERLAP, length // 3)
        ):
            inside = [at for at, part in enumerate(tokens.sequence_ids) if part == 1] or [0]
            spans = tokens.offsets[inside[0] : inside[-1] + 1]
            shift = spans[0][0]
            offsets = [[start - shift, end - shift] for start, end in spans]
            rows.append(Row(inputs, [inside[0], offsets, context[shift : spans[-1][1]]]))
        return rows

    def decode(self, outputs: list[Array], context: Any) -> Any:
        """Return the best span's score and text, and the score of giving no answer."""
        first, offsets, text = context
        starts, ends = (np.ravel(logits).astype(np.float64) for logits in outputs)
        inside = slice(first, first + len(offsets))
        scores = starts[inside, None] + ends[None, inside]
        allowed = np.tril(np.triu(np.ones(scores.shape, bool)), _LONGEST_ANSWER - 1)
        start, end = np.unravel_index(np.where(allowed, scores, -np.inf).argmax(), scores.shape)
        span = text[offsets[start][0] : offsets[end][1]].strip()
        return [float(scores[start, end]), span, float(starts[0] + ends[0])]

    def combine(self, decoded: list[Any]) -> Any:
        score, span, _ = max(decoded, key=lambda window: window[0])
        return "" if self.may_abstain and min(window[2] for window in decoded) > score else span

    @property
    def metric(self) -> str:
        return "f1"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        start, end = named_output(outputs, "start"), named_output(outputs, "end")
        self.outputs = [0, 1] if start is None or end is None else [start, end]
        if len(outputs) < 2 or any(outputs[at][1].ndim != 2 for at in self.outputs):
            raise misfit(outputs[0], "is not one of two, for an answer's start and its end")
        self.may_abstain = any(not answers for answers in labels or [])

    def compare(self, prediction: Any, label: Any) -> Any:
        answers = [words for answer in label if (words := _squad_words(answer))] or [[]]
        ours = _squad_words(prediction)
        return max(_overlap(ours, words) for words in answers), ours in answers

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        f1, exact = np.array(compared, np.float64).T
        return Measures(
            {"f1": mean(f1, weights), "exact_match": mean(exact, weights)}, f1, chance=0.1
        )

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return not labelled


def _squad_words(text: str) -> list[str]:
    """Split a text as SQuAD's evaluation does: without case, punctuation and articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _overlap(a: list[str], b: list[str]) -> float:
    common = sum((Counter(a) & Counter(b)).values())
    return 2 * common / (len(a) + len(b)) if a and b else float(a == b)
