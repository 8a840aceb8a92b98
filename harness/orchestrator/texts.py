"""Score generated texts: against their transcripts, or step by step against the reference's."""

import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness.orchestrator.work import Scoring
from harness.protocol.generation import FORCED
from harness.protocol.tensors import Array
from harness.scenarios.generation.greedy import NO_TOKEN
from harness.worker import tensors
from harness.worker.scoring import Run

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def score_texts(scoring: Scoring, run: Run, folder: Path) -> None:
    """It writes the same files as worker/scoring.py."""
    count = sum(part.inputs[0].shape[0] for part in scoring.parts)
    stored = scoring.answers
    before = np.fromfile(stored.file, np.int64).reshape(count, -1) if stored else None
    answers: list[Array] = []
    for part in scoring.parts:
        [(name, prompts)] = tensors.read_group([each.model_dump() for each in part.inputs]).items()
        done, size = len(answers), scoring.batch_size
        for start in range(0, len(prompts), size):
            rows = np.arange(start, min(start + size, len(prompts)))
            inputs = {name: prompts[np.resize(rows, size)]}
            if before is not None and not scoring.tokenizer:
                inputs[FORCED] = before[done + np.resize(rows, size)]
            answers += list(run(inputs)[0][1][: len(rows)])
    found = np.array(answers, np.int64)
    judge = _word_errors if scoring.tokenizer else _agreement
    found.tofile(folder / "answers.bin")
    judge(scoring, found, found if before is None else before).tofile(folder / "scores.bin")


def words(text: str) -> list[str]:
    """Without case and punctuation, which a transcript has no one right way to write."""
    folded = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall("".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded))


def _agreement(scoring: Scoring, found: Array, before: Array) -> Array:
    steps = before != NO_TOKEN
    agreed = ((found == before) & steps).sum(axis=1) / steps.sum(axis=1)
    return np.column_stack([agreed, 1 - agreed, steps.sum(axis=1)])


def _word_errors(scoring: Scoring, found: Array, before: Array) -> Array:
    """A clip scores 1 less its rate, and weighs as much as its words."""
    from rapidfuzz.distance import Levenshtein
    from tokenizers import Tokenizer

    decode: Callable[[list[int]], str] = Tokenizer.from_file(str(scoring.tokenizer)).decode
    labels = (part.labels.model_dump() for part in scoring.parts if part.labels)
    transcripts = [words(json.loads(text)) for each in labels for text in tensors.read(each)]
    rows = []
    for right, *texts in zip(transcripts, found, before, strict=True):
        own, reference = (words(decode(each[each != NO_TOKEN].tolist())) for each in texts)
        size = max(1, len(right))
        rows.append([1 - Levenshtein.distance(own, right) / size, own != reference, size])
    return np.array(rows, np.float64)
