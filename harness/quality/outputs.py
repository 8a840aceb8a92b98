"""Compare outputs with the reference, a piece at a time: outputs can be huge."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from harness import scratch
from harness.protocol.tensors import Array
from harness.quality.errors import Finding, FloatTally, IntegerTally, channels_by_scale
from harness.quality.records import Check
from harness.quality.ties import BadIndicesError, by_score
from harness.tensors import Ranking, Tensor

Limits = tuple[float, bool, Collection[int]]  # as `OutputCheck.result` takes them

_PIECE = 2**18  # elements
_MOST_FOR_SCALES = 2**22  # the elements of an output in which its channels' scales are sought
_NOT_SCORES = re.compile(r"embed|hidden|pool|feature", re.IGNORECASE)
_REPEATS_WITHIN = 1e-4  # threads may sum in another order


class OutputCheck:
    """One model's outputs against the reference's, pooled over any number of batches."""

    def __init__(self, random: Mapping[int, str] | None = None) -> None:
        """`random` says, by position, why an output does not repeat itself."""
        self._random = random or {}
        self._outputs: dict[int, _Output] = {}
        self._miscount: str | None = None

    def add(
        self, found: list[Tensor], expected: list[Tensor], rankings: Sequence[Ranking] = ()
    ) -> "OutputCheck":
        """Outputs pair up by position."""
        for place, tensor in enumerate(expected):
            self._outputs.setdefault(place, _Output(tensor.name, self._random.get(place)))
        if len(found) != len(expected):
            if len(self._random) < len(expected):
                self._miscount = f"{len(found)} outputs where the reference has {len(expected)}"
            return self
        with TemporaryDirectory(prefix=scratch.prefix("task")) as folder:
            for ranking in rankings:
                try:
                    found = by_score(found, ranking, Path(folder))
                    expected = by_score(expected, ranking, Path(folder))
                except BadIndicesError as error:
                    self._outputs[ranking.indices].fault = str(error)
            for place, pair in enumerate(zip(found, expected, strict=True)):
                self._outputs[place].add(*pair)
        return self

    def result(self, tolerance: float, exact: bool, scored: Collection[int] = ()) -> Check:
        """Report the worst of all outputs. With `exact`, for fp32, huge values must be right too.

        The outputs at the positions `scored` are judged by their quality, and have no tolerance.
        """
        outputs = list(self._outputs.values())
        if self._miscount or not outputs:
            unchecked = None if outputs else "there is no output"
            return Check(tolerance=tolerance, mismatch=self._miscount, unchecked=unchecked)
        findings = [
            (output, output.finding(math.inf if position in scored else tolerance, exact))
            for position, output in enumerate(outputs)
        ]
        unscored = [found.error for at, (_, found) in enumerate(findings) if at not in scored]
        wrong = [(each, found) for each, found in findings if found.mismatch]
        judged = wrong + [(each, found) for each, found in findings if not each.proves_nothing]
        # Beside a NaN or a wrong shape, the error of the other outputs would mislead.
        misleading = any(found.error is None for _, found in wrong) or (
            not wrong and any(each.is_nan for each in outputs)
        )
        judged = [] if misleading else judged
        # One constant output, such as a count, is no cause for a warning.
        reasons = [each.gap or (None if judged else each.proves_nothing) for each in outputs]
        agreements = [each.agreement for each, found in judged if found.cosine is not None]
        return Check(
            error=max((f.error for _, f in judged if f.error is not None), default=None),
            cosine=min((f.cosine for _, f in judged if f.cosine is not None), default=None),
            top1_agreement=min((each for each in agreements if each is not None), default=None),
            tolerance=tolerance if unscored else None,
            unscored_error=max(filter(None, unscored), default=None) if scored else None,
            mismatch=next((f"{each.title} {found.mismatch}" for each, found in wrong), None),
            unchecked=None if wrong else next(filter(None, reasons), None),
        )


def unrepeatable(first: list[Tensor], again: list[Tensor]) -> set[int]:
    """The outputs that differ, in value or shape, between two runs on the same inputs."""
    if len(first) != len(again):
        return set(range(len(first)))
    return {
        place
        for place, (a, b) in enumerate(zip(first, again, strict=True))
        if OutputCheck().add([b], [a]).result(_REPEATS_WITHIN, exact=True).mismatch
    }


def worst(checks: Sequence[Check]) -> Check:
    """Of the checks at several shapes."""

    def known(field: str) -> list[float]:
        return [value for each in checks if (value := getattr(each, field)) is not None]

    wrong = [each for each in checks if each.mismatch]
    measurable = all(each.error is not None for each in wrong or checks)
    return Check(
        error=max(known("error")) if measurable else None,
        cosine=min(known("cosine"), default=None) if measurable else None,
        top1_agreement=min(known("top1_agreement"), default=None),
        tolerance=checks[0].tolerance,
        unscored_error=max(known("unscored_error"), default=None),
        mismatch=wrong[0].mismatch if wrong else None,
        unchecked=None if wrong else next((c.unchecked for c in checks if c.unchecked), None),
    )


class _Output:
    """One output, over all batches."""

    def __init__(self, name: str, random: str | None) -> None:
        self.title, self._random = name if name == "output" else f"output {name}", random
        self.fault: str | None = None
        self._tally: FloatTally | IntegerTally | None = None
        self._small_channels: dict[int, FloatTally] = {}  # by their place in the order of scales
        self._size = self._nans = self._rows = self._agreeing = 0
        self._low, self._high = math.inf, -math.inf

    def add(self, found: Tensor, expected: Tensor) -> None:
        if self._random:  # its values prove nothing, unless they are no numbers
            if _holds_nan(found) and not _holds_nan(expected):
                self.fault = "holds NaN where the reference does not"
            return
        if found.shape != expected.shape:
            self.fault = f"has shape {found.shape}, not {expected.shape}"
            return
        self._size += math.prod(expected.shape)
        if "string" in (found.dtype, expected.dtype):
            self.fault = (
                self.fault if _strings(found) == _strings(expected) else "has other strings"
            )
            return
        for ours, theirs in zip(_pieces(found), _pieces(expected), strict=True):
            self._add_piece(ours, theirs, expected)
        if "float" in expected.dtype:
            self._add_small_channels(found, expected)
        if _are_class_scores(expected):
            self._rows += expected.shape[0]
            self._agreeing += _agreeing_rows(found, expected)

    def _add_piece(self, found: Array, expected: Array, tensor: Tensor) -> None:
        floats = expected.dtype.kind == "f"
        if floats and (nan := np.isnan(expected)).any():  # runtimes pass NaN on differently
            self._nans += int(nan.sum())
            found, expected = found[~nan], expected[~nan]
        if expected.size:
            self._low = min(self._low, expected.min().item())
            self._high = max(self._high, expected.max().item())
            self._tally = self._tally or (
                FloatTally() if floats else IntegerTally(tensor.dtype, len(tensor.shape))
            )
            self._tally.add(found, expected)

    def _add_small_channels(self, found: Tensor, expected: Tensor) -> None:
        if len(expected.shape) < 2 or not 0 < expected.row_size <= _MOST_FOR_SCALES:
            return
        count = min(expected.shape[0], _MOST_FOR_SCALES // expected.row_size)
        reference = expected.rows(0, count)
        axis, groups = channels_by_scale(reference) or (0, [])
        for place, channels in enumerate(groups[1:]):
            ours, theirs = (a.take(channels, axis) for a in (found.rows(0, count), reference))
            known = ~np.isnan(theirs)
            self._small_channels.setdefault(place, FloatTally()).add(ours[known], theirs[known])

    def finding(self, tolerance: float, exact: bool) -> Finding:
        if self.fault:
            return Finding(mismatch=self.fault)
        whole = self._tally.finding(tolerance, exact) if self._tally else Finding(error=0.0)
        if whole.error is None:
            return whole
        small = [tally.finding(tolerance, exact) for tally in self._small_channels.values()]
        worst = max([whole, *small], key=lambda finding: finding.error or 0)
        if worst is whole or not worst.mismatch:
            return worst
        return replace(worst, mismatch=f"{worst.mismatch}, in its channels of a smaller scale")

    @property
    def agreement(self) -> float | None:
        return self._agreeing / self._rows if self._rows else None

    @property
    def is_nan(self) -> bool:
        return bool(self._nans) and not self._tally

    @property
    def gap(self) -> str | None:
        """Why some of its entries are not checked."""
        if self._random:
            return f"{self.title} {self._random}"
        if self._nans:
            where = f"{self._nans:,} of {self._size:,} entries"
            return f"the reference's {self.title} holds NaN in {where}"
        return None

    @property
    def proves_nothing(self) -> str | None:
        """Why any runtime would pass, or none."""
        if self._random or self.is_nan:
            return self.gap
        if not self._size:
            return f"the reference's {self.title} is empty"
        if self._low == self._high and (self._size > 1 or abs(self._low) in (0, math.inf)):
            return f"the reference's {self.title} is constant"
        return None


def _strings(tensor: Tensor) -> object:
    return json.loads(tensor.file.read_bytes()) if tensor.dtype == "string" else None


def _pieces(tensor: Tensor, count: int = _PIECE) -> Iterator[Array]:
    with tensor.file.open("rb") as file:
        while (piece := np.fromfile(file, tensor.dtype, count)).size:
            yield piece.view(piece.real.dtype) if np.iscomplexobj(piece) else piece


def _holds_nan(tensor: Tensor) -> bool:
    return "float" in tensor.dtype and any(np.isnan(piece).any() for piece in _pieces(tensor))


def _are_class_scores(tensor: Tensor) -> bool:
    rows_of_scores = len(tensor.shape) == 2 and 2 <= tensor.shape[1] <= _PIECE
    return rows_of_scores and "float" in tensor.dtype and not _NOT_SCORES.search(tensor.name)


def _agreeing_rows(found: Tensor, expected: Tensor) -> int:
    classes = expected.shape[1]
    count = _PIECE // classes * classes
    return sum(
        int(np.count_nonzero(a.reshape(-1, classes).argmax(1) == b.reshape(-1, classes).argmax(1)))
        for a, b in zip(_pieces(found, count), _pieces(expected, count), strict=True)
    )
