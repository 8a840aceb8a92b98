"""The metrics: how outputs become answers, and how answers are scored. One fits each model."""

import json
import math
import re
import unicodedata
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from harness.datamodel import DataModel
from harness.protocol.failures import InvalidError
from harness.protocol.job import NO_TOKEN
from harness.protocol.tensors import Array
from harness.quality.errors import channels_by_scale
from harness.quality.records import WER

VOID = 255  # the usual label of a pixel that has no class
_CLASS_SCORES = re.compile("logit|prob|class", re.IGNORECASE)
_EMBEDDINGS = re.compile("embed|hidden|feature|pool", re.IGNORECASE)
_FEW_CLASSES, _IMAGENET_CLASSES = 100, 1000  # an output of another width is taken for an embedding
_SAME_DIRECTION = 0.99  # the cosine below which an embedding counts as changed
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


class Scored(NamedTuple):
    """Each has an entry for each sample."""

    score: Array
    reference: Array
    changed: Array
    length: Array


class Scorer(DataModel, ABC):
    metric: str
    output: int | None = 0  # the position of the output that it reads; None for all
    # Whether that output means nothing besides its answer, so that it needs no tolerance.
    replaces_tolerance: bool = True

    def answers(self, output: Array) -> Array:
        """Turn an output into answers. Both have a row for each sample."""
        return output

    @abstractmethod
    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        """Score a cell's answers, and the reference's, which are `expected`."""


class ClassScorer(Scorer):
    """Accuracy or agreement, for a class of each sample or of each of its tokens or pixels."""

    kind: Literal["classes"] = "classes"
    class_axis: int | None = None  # None where the output is the answer already
    threshold: float | None = None  # for a binary classifier's one output
    classes: int | None = None

    def answers(self, output: Array) -> Array:
        if self.threshold is not None:
            output = output > self.threshold
        elif self.class_axis is not None:
            output = output.argmax(self.class_axis)
        return output.astype(np.min_scalar_type(-self.classes) if self.classes else np.int32)

    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        truth = expected if labels is None else labels.reshape(answers.shape)
        counted = self.counted(truth, labelled=labels is not None)
        length = counted.sum(axis=1)
        score, reference, changed = (
            (hits & counted).sum(axis=1) / np.maximum(1, length)
            for hits in (answers == truth, expected == truth, answers != expected)
        )
        return Scored(score, reference, changed, length)

    def counted(self, truth: Array, labelled: bool) -> Array:
        if not labelled:
            return np.ones(truth.shape, bool)
        has_void = truth.shape[1] > 1 and (self.classes or 0) <= VOID
        return np.asarray((truth >= 0) & ~(has_void & (truth == VOID)))


class CosineScorer(Scorer):
    """The cosine to the reference's output. With mixed scales, that of the worst of them."""

    kind: Literal["cosine"] = "cosine"
    metric: str = "cosine"
    replaces_tolerance: bool = False  # a cosine does not see an error of scale
    channels: tuple[int, list[list[int]]] | None = None  # as `channels_by_scale` gives them

    def answers(self, output: Array) -> Array:
        if self.channels:  # first, so that each is a run of the flattened answer
            output = np.moveaxis(output, self.channels[0], 1)
        return output.astype(np.float32)

    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        groups = self.channels[1] if self.channels else [[0]]
        shape = len(answers), sum(map(len, groups)), -1
        ours, theirs = answers.reshape(shape), expected.reshape(shape)
        score = np.min([_cosines(ours[:, group], theirs[:, group]) for group in groups], axis=0)
        ones = np.ones(len(score))
        return Scored(score, ones, score < _SAME_DIRECTION, ones)


class TokenScorer(Scorer):
    """The share of a generation's steps that choose the reference's token, having been fed its."""

    kind: Literal["tokens"] = "tokens"
    metric: str = "agreement"

    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        steps = expected != NO_TOKEN
        agreed = ((answers == expected) & steps).sum(axis=1) / steps.sum(axis=1)
        return Scored(agreed, np.ones(len(agreed)), 1 - agreed, steps.sum(axis=1))


class TranscriptScorer(Scorer):
    """A clip scores 1 less its word error rate, and weighs as much as its words."""

    kind: Literal["transcripts"] = "transcripts"
    metric: str = WER
    tokenizer: Path

    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        from rapidfuzz.distance import Levenshtein

        assert labels is not None
        decode, rows = _tokenizer(self.tokenizer).decode, []
        for label, *generated in zip(labels, answers, expected, strict=True):
            ours, theirs = (words(decode(ids[ids != NO_TOKEN].tolist())) for ids in generated)
            right = words(json.loads(label))
            length = max(1, len(right))
            scores = [1 - Levenshtein.distance(text, right) / length for text in (ours, theirs)]
            rows.append([*scores, ours != theirs, length])
        return Scored(*np.array(rows, np.float64).T)


class FunctionScorer(Scorer):
    """The user's own function. It runs in user_metric.py, and a sample's score is its answer."""

    kind: Literal["function"] = "function"
    output: int | None = None
    file: Path
    reads: list[Path] = []  # the other files of the user's that it needs

    def score(self, answers: Array, expected: Array, labels: Array | None) -> Scored:
        ours, theirs = answers[:, 0], expected[:, 0]
        return Scored(ours, theirs, ~np.isclose(ours, theirs), np.ones(len(ours)))


AnyScorer = Annotated[
    ClassScorer | CosineScorer | TokenScorer | TranscriptScorer | FunctionScorer,
    Field(discriminator="kind"),
]


def words(text: str) -> list[str]:
    """Split a text without case and punctuation, which have no one right spelling."""
    folded = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall("".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded))


@cache
def _tokenizer(file: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(file))


def _cosines(answers: Array, expected: Array) -> Array:
    a, b = (array.reshape(len(array), -1).astype(np.float64) for array in (answers, expected))
    with np.errstate(all="ignore"):
        cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return np.where((a == b).all(axis=1), 1, np.nan_to_num(cosines).clip(0, 1))


def output_to_score(names: list[str]) -> int:
    named = [at for at, name in enumerate(names) if _CLASS_SCORES.search(name)]
    pooled = [at for at, name in enumerate(names) if "sentence" in name]
    return next(iter(named or pooled), 0)


def scorer_without_labels(position: int, name: str, output: Array) -> AnyScorer | None:
    """Choose by the reference's output for some samples. None where no metric fits."""
    shape = output.shape[1:]
    if output.dtype.kind != "f":
        return ClassScorer(metric="agreement", output=position)
    if math.prod(shape) < 2:  # the cosine of two numbers is 1, however far apart they are
        return None
    axis, is_embedding = _usual_class_axis(shape), _EMBEDDINGS.search(name)
    named = bool(_CLASS_SCORES.search(name)) and output.shape[axis] > 1
    channels = None if is_embedding else channels_by_scale(output)
    width = shape[0] if len(shape) == 1 and not (is_embedding or channels) else 0
    if named or 0 < width <= _FEW_CLASSES or width == _IMAGENET_CLASSES:
        return ClassScorer(
            metric="agreement",
            output=position,
            class_axis=axis,
            classes=output.shape[axis],
            replaces_tolerance=named,  # otherwise it is only a guess that they are classes
        )
    return CosineScorer(output=position, channels=channels)


def scorer_for_labels(position: int, name: str, output: Array, label: list[int]) -> ClassScorer:
    """Choose how classes are read from the reference's output. `label` is a label's shape."""
    shape, is_float = list(output.shape[1:]), output.dtype.kind == "f"
    scorer = ClassScorer(metric="accuracy", output=position)
    fitting = [at + 1 for at in range(len(shape)) if [*shape[:at], *shape[at + 1 :]] == label]
    if math.prod(shape) == math.prod(label):
        if is_float:  # a binary classifier's probability, or its logit
            is_logit = "logit" in name.lower() or output.min() < 0 or output.max() > 1
            scorer.threshold, scorer.classes = 0 if is_logit else 0.5, 2
    elif fitting and is_float:
        axis = _usual_class_axis(shape) if _usual_class_axis(shape) in fitting else fitting[0]
        scorer.class_axis, scorer.classes = axis, output.shape[axis]
    else:
        raise unscorable(name, shape, f"has no score for each class, for labels of shape {label}")
    return scorer


def unscorable(name: str, shape: list[int], problem: str) -> InvalidError:
    advice = "give `data` a `metric: file.py:function`"
    return InvalidError(f"the output {name} {shape} {problem}; {advice}")


def _usual_class_axis(shape: Any) -> int:
    """Classes come first in a picture's output, and otherwise last."""
    return 1 if len(shape) == 3 else len(shape)
