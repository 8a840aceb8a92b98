"""Labels as class numbers. They may be numbers already, or the model's names for its classes."""

import re
from collections import Counter

import numpy as np

from harness.errors import suggest
from harness.inputs.samples import Sample
from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array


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
        """One number, or one for each token or pixel, where a negative one is not scored."""
        label = np.asarray(sample.label)
        if label.ndim and label.size > 1:
            if label.dtype.kind not in "iub":
                raise self._unknown(
                    sample, "expected class numbers; for other tasks give a `metric`"
                )
            return label.astype(np.int64)
        value = label.item()
        number = self._single(value.decode() if isinstance(value, bytes) else value, sample)
        self.highest = max(self.highest or (number, sample.place), (number, sample.place))
        return np.array(number, np.int64)

    def _single(self, value: object, sample: Sample) -> int:
        name, text = _plain(str(value)), str(value).strip()
        if name in self._numbers:
            return self._numbers[name]
        if name in self._shared:
            raise self._unknown(sample, f"several classes are named '{value}'; give its number")
        if re.fullmatch(r"\d{1,9}([.,]0*)?|true|false", text, re.IGNORECASE):
            number = (
                {"true": 1, "false": 0}.get(name)
                if text.isalpha()
                else int(re.split("[.,]", text)[0])
            )
            if number is not None and number < (len(self.classes) or number + 1):
                return number
        known = (
            f"a number from 0 to {len(self.classes) - 1}" if self.classes else "a class's number"
        )
        hint = f", or a name: {suggest(text, [n[0] for n in self.classes])}" if self.classes else ""
        raise self._unknown(sample, f"unknown label '{text[:60]}'; expected {known}{hint}")

    def _unknown(self, sample: Sample, problem: str) -> InvalidError:
        return InvalidError(f"{sample.place}: {problem}", "data", "label")


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
