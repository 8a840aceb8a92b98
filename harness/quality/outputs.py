"""Compare outputs with the reference in chunks, since outputs can be huge."""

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

_CHUNK = 2**18  # elements
_SCALE_SAMPLE = 2**22  # elements examined to find the channels' scales
_NOT_SCORES = re.compile(r"embed|hidden|pool|feature", re.IGNORECASE)
_REPEAT_TOLERANCE = 1e-4  # threads may sum in another order


class OutputCheck:
    """Compares one model's outputs with the reference's, over any number of batches."""

    def __init__(self, random: Mapping[int, str] | None = None) -> None:
        """`random` maps the position of a nondeterministic output to the reason."""
        self._random = random or {}
        self._outputs: dict[int, _Output] = {}
        self._wrong_count: str | None = None

    def add(
        self, actual: list[Tensor], expected: list[Tensor], rankings: Sequence[Ranking] = ()
    ) -> "OutputCheck":
        """Add a batch. Outputs are paired by position."""
        for position, tensor in enumerate(expected):
            self._outputs.setdefault(position, _Output(tensor.name, self._random.get(position)))
        if len(actual) != len(expected):
            if len(self._random) < len(expected):
                self._wrong_count = f"{len(actual)} outputs where the reference has {len(expected)}"
            return self
        with TemporaryDirectory(prefix=scratch.prefix("task")) as folder:
            for ranking in rankings:
                try:
                    actual = by_score(actual, ranking, Path(folder))
                    expected = by_score(expected, ranking, Path(folder))
                except BadIndicesError as error:
                    self._outputs[ranking.indices].fault = str(error)
            for position, pair in enumerate(zip(actual, expected, strict=True)):
                self._outputs[position].add(*pair)
        return self

    def result(self, tolerance: float, exact: bool, scored: Collection[int] = ()) -> Check:
        """Report the worst of all outputs. With `exact`, for fp32, huge values must be right too.

        The outputs at the positions `scored` are judged by their quality, and have no tolerance.
        """
        outputs = list(self._outputs.values())
        if self._wrong_count or not outputs:
            unchecked = None if outputs else "there is no output"
            return Check(tolerance=tolerance, mismatch=self._wrong_count, unchecked=unchecked)
        findings = [
            (output, output.finding(math.inf if position in scored else tolerance, exact))
            for position, output in enumerate(outputs)
        ]
        unscored = [f.error for position, (_, f) in enumerate(findings) if position not in scored]
        wrong = [(output, f) for output, f in findings if f.mismatch]
        judged = wrong + [(output, f) for output, f in findings if not output.why_uninformative]
        # Beside a NaN or a wrong shape, the error of the other outputs would mislead.
        misleading = any(finding.error is None for _, finding in wrong) or (
            not wrong and any(output.is_nan for output in outputs)
        )
        judged = [] if misleading else judged
        # One constant output, such as a count, is no cause for a warning.
        reasons = [
            output.gap or (None if judged else output.why_uninformative) for output in outputs
        ]
        agreements = [output.agreement for output, finding in judged if finding.cosine is not None]
        return Check(
            error=max((f.error for _, f in judged if f.error is not None), default=None),
            cosine=min((f.cosine for _, f in judged if f.cosine is not None), default=None),
            top1_agreement=min((share for share in agreements if share is not None), default=None),
            tolerance=tolerance if unscored else None,
            unscored_error=max(filter(None, unscored), default=None) if scored else None,
            mismatch=next((f"{output.title} {f.mismatch}" for output, f in wrong), None),
            unchecked=None if wrong else next(filter(None, reasons), None),
        )


def unrepeatable(first: list[Tensor], again: list[Tensor]) -> set[int]:
    """Return the positions of outputs that differ between two runs on the same inputs."""
    if len(first) != len(again):
        return set(range(len(first)))
    return {
        position
        for position, (a, b) in enumerate(zip(first, again, strict=True))
        if OutputCheck().add([b], [a]).result(_REPEAT_TOLERANCE, exact=True).mismatch
    }


def worst(checks: Sequence[Check]) -> Check:
    """Combine the checks at several shapes into their worst case."""

    def known(field: str) -> list[float]:
        return [value for check in checks if (value := getattr(check, field)) is not None]

    wrong = [check for check in checks if check.mismatch]
    measurable = all(check.error is not None for check in wrong or checks)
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
    """Accumulates one output's error over all batches."""

    def __init__(self, name: str, random: str | None) -> None:
        self.title, self._random = name if name == "output" else f"output {name}", random
        self.fault: str | None = None
        self._tally: FloatTally | IntegerTally | None = None
        self._small_channels: dict[int, FloatTally] = {}  # by their place in the order of scales
        self._size = self._nans = self._rows = self._agreeing = 0
        self._low, self._high = math.inf, -math.inf

    def add(self, actual: Tensor, expected: Tensor) -> None:
        if self._random:  # only NaN can be checked in a random output
            if _holds_nan(actual) and not _holds_nan(expected):
                self.fault = "holds NaN where the reference does not"
            return
        if actual.shape != expected.shape:
            self.fault = f"has shape {actual.shape}, not {expected.shape}"
            return
        self._size += math.prod(expected.shape)
        if "string" in (actual.dtype, expected.dtype):
            if _strings(actual) != _strings(expected):
                self.fault = "has other strings"
            return
        for actual_part, expected_part in zip(_chunks(actual), _chunks(expected), strict=True):
            self._add_chunk(actual_part, expected_part, expected)
        if "float" in expected.dtype:
            self._add_small_channels(actual, expected)
        if _are_class_scores(expected):
            self._rows += expected.shape[0]
            self._agreeing += _agreeing_rows(actual, expected)

    def _add_chunk(self, actual: Array, expected: Array, tensor: Tensor) -> None:
        floats = expected.dtype.kind == "f"
        if floats and (nan := np.isnan(expected)).any():  # runtimes pass NaN on differently
            self._nans += int(nan.sum())
            actual, expected = actual[~nan], expected[~nan]
        if expected.size:
            self._low = min(self._low, expected.min().item())
            self._high = max(self._high, expected.max().item())
            self._tally = self._tally or (
                FloatTally() if floats else IntegerTally(tensor.dtype, len(tensor.shape))
            )
            self._tally.add(actual, expected)

    def _add_small_channels(self, actual: Tensor, expected: Tensor) -> None:
        if len(expected.shape) < 2 or not 0 < expected.row_size <= _SCALE_SAMPLE:
            return
        count = min(expected.shape[0], _SCALE_SAMPLE // expected.row_size)
        reference = expected.rows(0, count)
        axis, groups = channels_by_scale(reference) or (0, [])
        for position, channels in enumerate(groups[1:]):
            values = actual.rows(0, count).take(channels, axis)
            wanted = reference.take(channels, axis)
            known = ~np.isnan(wanted)
            tally = self._small_channels.setdefault(position, FloatTally())
            tally.add(values[known], wanted[known])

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
        """Explain why some entries are not checked, if any are not."""
        if self._random:
            return f"{self.title} {self._random}"
        if self._nans:
            where = f"{self._nans:,} of {self._size:,} entries"
            return f"the reference's {self.title} holds NaN in {where}"
        return None

    @property
    def why_uninformative(self) -> str | None:
        """Explain why any runtime would pass this output's check, if that is so."""
        if self._random or self.is_nan:
            return self.gap
        if not self._size:
            return f"the reference's {self.title} is empty"
        if self._low == self._high and (self._size > 1 or abs(self._low) in (0, math.inf)):
            return f"the reference's {self.title} is constant"
        return None


def _strings(tensor: Tensor) -> object:
    return json.loads(tensor.file.read_bytes()) if tensor.dtype == "string" else None


def _chunks(tensor: Tensor, count: int = _CHUNK) -> Iterator[Array]:
    with tensor.file.open("rb") as file:
        while (chunk := np.fromfile(file, tensor.dtype, count)).size:
            yield chunk.view(chunk.real.dtype) if np.iscomplexobj(chunk) else chunk


def _holds_nan(tensor: Tensor) -> bool:
    return "float" in tensor.dtype and any(np.isnan(chunk).any() for chunk in _chunks(tensor))


def _are_class_scores(tensor: Tensor) -> bool:
    rows_of_scores = len(tensor.shape) == 2 and 2 <= tensor.shape[1] <= _CHUNK
    return rows_of_scores and "float" in tensor.dtype and not _NOT_SCORES.search(tensor.name)


def _agreeing_rows(actual: Tensor, expected: Tensor) -> int:
    classes = expected.shape[1]
    count = _CHUNK // classes * classes
    return sum(
        int(np.count_nonzero(a.reshape(-1, classes).argmax(1) == b.reshape(-1, classes).argmax(1)))
        for a, b in zip(_chunks(actual, count), _chunks(expected, count), strict=True)
    )
