"""The batches on which a quantiser is calibrated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from harness.build.requests import Convert, Exported
from harness.data.generate import Feed, stored_rows
from harness.protocol.backend import encoder_of
from harness.protocol.runtime import Conversion, Converted
from harness.protocol.tensors import Array, Inputs

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 128


class _Batches(ABC):
    was_read = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _make(self) -> Iterator[Inputs]: ...

    def __iter__(self) -> Iterator[Inputs]:
        for batch in self._make():
            self.was_read = True
            yield batch

    def example(self) -> Inputs:
        return next(self._make())


def calibration_for(task: Convert) -> "CalibrationBatches | HeldBack":
    inputs = task.inputs
    if any(item.declared.calibration for item in inputs):
        return HeldBack(task)
    # Too few samples to split: none that is scored may calibrate.
    unsupplied: dict[str, object] = {"timed": [], "row_axis": None, "rows": []}
    inputs = [
        item.replace(declared=item.declared.replace(**unsupplied)) if item.declared.timed else item
        for item in inputs
    ]
    return CalibrationBatches(task.replace(inputs=inputs))


class HeldBack(_Batches):
    """The samples of a model's `data` that are set aside for this, each at its own shape."""

    def __init__(self, task: Convert) -> None:
        supplied = [item for item in task.inputs if item.declared.calibration]
        self._inputs = [item.declared for item in supplied]
        self._constants = {
            item.declared.name: np.full(item.shape(task.dims), item.spec.value, item.declared.dtype)
            for item in task.inputs
            if not item.declared.calibration
        }
        self._size, self._left = supplied[0].shape(task.dims)[0], _MOST_SAMPLES
        self._batches: list[tuple[int, Array]] = []
        for number, stored in enumerate(self._inputs[0].calibration):
            rows = np.arange(min(self._left, stored.shape[0]))
            self._left -= len(rows)
            self._batches += [(number, rows[at:][: self._size]) for at in rows[:: self._size]]

    def __len__(self) -> int:
        return len(self._batches)

    def _make(self) -> Iterator[Inputs]:
        for number, rows in self._batches:
            filled = np.resize(rows, self._size)
            yield self._constants | {
                model_input.name: stored_rows(
                    model_input.calibration[number], model_input.dtype, filled
                )
                for model_input in self._inputs
            }

    @property
    def note(self) -> str:
        return f"int8 was calibrated on {_MOST_SAMPLES - self._left} of the given samples"


class CalibrationBatches(_Batches):
    """The user's own rows, chosen by content, where there are any, and otherwise random ones."""

    def __init__(self, task: Convert) -> None:
        self._feed, self._dims = Feed(task.inputs, task.seed), task.dims
        self._rows = self._feed.sample()[:_MOST_SAMPLES]
        self._step = self._feed.rows_at_once(task.dims)
        # A file that holds just one batch is no sample to choose from, and counts all the same.
        whole = [item.declared.supplied for item in task.inputs if item.spec.file]
        self._given = len(self._rows) or min(max(whole, default=0), self._step)

    def __len__(self) -> int:
        return math.ceil((self._given or _RANDOM_SAMPLES) / self._step)

    def _make(self) -> Iterator[Inputs]:
        first = 0 if self._given else 1  # random values other than those that will be checked
        for number in range(len(self)):
            rows = self._rows[number * self._step :][: self._step]
            yield self._feed.arrays(self._dims, rows, first + number)

    @property
    def note(self) -> str:
        if self._given:
            return f"int8 was calibrated on {self._given} of the given samples"
        return (
            "int8 was calibrated on random data only, so its error says little about real inputs; "
            "it needs `data` with enough distinct samples"
        )


def convert(task: Convert, out: Path) -> Exported:
    """Hand a conversion to a runtime's converter, in the plain terms of harness.plugin."""
    shapes = {
        item.declared.name: [-1 if isinstance(axis, str) else axis for axis in item.axes]
        for item in task.inputs
    }
    calibration = calibration_for(task)
    path = task.path or out
    conversion = Conversion(
        path, out, task.precision, shapes, calibration, task.options, task.recipe, task.is_decoder
    )
    made: Converted = resolve_name(task.converter)(conversion)
    if task.is_decoder and encoder_of(path).exists():
        (place := encoder_of(made.file).parent).mkdir()
        resolve_name(task.converter)(replace(conversion, path=encoder_of(path), out=place))
    files = (file for file in out.rglob("*") if file.is_file())
    return Exported(
        file=made.file.relative_to(out),
        calibrated=calibration.was_read,
        weight_bytes=made.weight_bytes or sum(file.stat().st_size for file in files),
        notes=list(made.notes),
    )
