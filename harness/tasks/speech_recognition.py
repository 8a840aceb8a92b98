"""Speech recognition: the answer is a text, from CTC's frames or from a decoder's tokens."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import numpy as np

from harness.tasks.task import Array, Measures, Outputs, Task, mean, misfit

# Chinese, Japanese, Thai, Lao, Burmese and Khmer have no spaces, so each character is a word.
_NO_SPACES = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD = re.compile(rf"[{_NO_SPACES}]|[^\s{_NO_SPACES}]+")


@dataclass
class SpeechRecognition(Task):
    name = "speech_recognition"
    label_kind = "transcript"

    # CTC's symbols by number, with "" for the blank. Without them, the output is tokens.
    symbols: list[str] = field(default_factory=list)
    english: bool = True  # unless a transcript has other letters

    def decode(self, outputs: list[Array], context: Any) -> Any:
        if not self.symbols:
            return self._tokenizer.decode(outputs[0][outputs[0] >= 0].tolist()).strip()
        numbers = (number for number, _ in groupby(outputs[0].argmax(axis=1).tolist()))
        return " ".join("".join(self.symbols[n] for n in numbers if n < len(self.symbols)).split())

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.files["tokenizer.json"]))

    @property
    def metric(self) -> str:
        return "wer"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        if self.symbols and outputs[0][1].ndim != 3:
            raise misfit(outputs[0], "has no score for each frame and symbol")
        letters = [c for label in labels or [] for c in label if c.isalpha()]
        self.english &= sum(map(str.isascii, letters)) >= 0.995 * len(letters)

    def compare(self, prediction: Any, label: Any) -> Any:
        """Count errors and length: in words, in characters, and in words as they were spelt."""
        ours, right = (
            words(_as_english(text) if self.english else text) for text in (prediction, label)
        )
        pairs = (ours, right), (" ".join(ours), " ".join(right)), (words(prediction), words(label))
        return [[_distance(*pair), max(1, len(pair[1]))] for pair in pairs]

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        errors, lengths = np.array(compared, np.float64).T
        rates = [mean(e / n, n * weights) for e, n in zip(errors, lengths, strict=True)]
        scores = dict(zip(("wer", "cer", "verbatim_wer"), rates, strict=True))
        return Measures(scores, 1 - errors[0] / lengths[0], lengths[0])

    def agreement(self, prediction: Any, expected: Any) -> float:
        return max(0, 1 - _distance(words(prediction), words(expected)) / self.length(expected))

    def length(self, expected: Any) -> float:
        return max(1, len(words(expected)))


def words(text: str) -> list[str]:
    """Split a text without case and punctuation, which have no one right spelling."""
    folded = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall("".join(" " if unicodedata.category(c)[0] in "PS" else c for c in folded))


def _as_english(text: str) -> str:
    """Spell numbers, contractions and titles in one way, as published error rates do."""
    return _english_normalizer()(text.replace("\u2019", "'"))


@cache
def _english_normalizer() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    normalizer: Callable[[str], str] = EnglishTextNormalizer()
    return normalizer


def _distance(a: Any, b: Any) -> int:
    from rapidfuzz.distance import Levenshtein

    return int(Levenshtein.distance(a, b))
