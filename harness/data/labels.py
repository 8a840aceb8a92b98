"""Labels as class numbers. They may be numbers already, or the model's names for its classes."""

import re
from collections import Counter

import numpy as np

from harness.data.samples import Sample
from harness.errors import suggest
from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array
from harness.quality.scorers import VOID


class Labels:
    def __init__(self, classes: list[list[str]], folders: list[str] | None) -> None:
        """`folders` count in order of name where the model has no names, as in training."""
        numbered = all(name.isdecimal() for name in folders or [])
        self.by_order = not classes and not numbered
        self.classes = [[name] for name in folders or []] if self.by_order else classes
        spellings = [{_plain(name) for name in names} for names in self.classes]
        counts = Counter(name for names in spellings for name in names)
        self._numbers = {
            n: at for at, names in enumerate(spellings) for n in names if counts[n] == 1
        }
        self._shared = {name for name, count in counts.items() if count > 1}
        self.highest: tuple[int, str] | None = None

    def number(self, sample: Sample) -> Array:
        """One number, or one for each token or pixel, where 255 or a negative one is not scored."""
        label = np.asarray(sample.label)
        if label.ndim and label.size > 1:
            if label.dtype.kind not in "iub":
                raise self._unknown(
                    sample, "expected class numbers; for other tasks give a `metric`"
                )
            numbers = label.astype(np.int64)
            highest = int(numbers[numbers != VOID].max(initial=0))
        else:
            value = label.item()
            highest = self._single(value.decode() if isinstance(value, bytes) else value, sample)
            numbers = np.array(highest, np.int64)
        self.highest = max(self.highest or (highest, sample.place), (highest, sample.place))
        return numbers

    def _single(self, value: object, sample: Sample) -> int:
        name, text = _plain(str(value)), str(value).strip()
        if name in self._numbers:
            return self._numbers[name]
        if name in self._shared:
            raise self._unknown(sample, f"several classes are named '{value}'; give its number")
        digits = re.fullmatch(r"(\d{1,9})([.,]0*)?", {"true": "1", "false": "0"}.get(name, text))
        if digits and (not self.classes or int(digits[1]) < len(self.classes)):
            return int(digits[1])
        expected = "a class's number, since the model has no names for its classes"
        if self.classes:
            names = suggest(text, [aliases[0] for aliases in self.classes])
            expected = f"a number from 0 to {len(self.classes) - 1}, or a name: {names}"
        raise self._unknown(sample, f"unknown label '{text[:60]}'; expected {expected}")

    def _unknown(self, sample: Sample, problem: str) -> InvalidError:
        return InvalidError(f"{sample.place}: {problem}", "data", "label")


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
