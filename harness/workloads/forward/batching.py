"""Run a server's requests together, as far as that is shown to leave their outputs the same."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from harness.protocol.tensors import Array, Inputs
from harness.shipped.check import relative_error
from harness.workloads.forward.predictor import Predictor

_MASK = "attention_mask"
_UNCHANGED = 1e-4  # the error that another row's content, or the padding's, may cause
_PADDING_ROUNDING = 2e-2  # at most, whatever the precision
_TRIAL_PADDING = 7
_FREE_PADDING = 32  # tokens; beyond those, a row is padded to at most twice its length


class Batcher:
    def __init__(self, predictor: Predictor, most: int, example: Inputs, tolerance: float) -> None:
        """Try batching and padding on the row `example`. `tolerance` is the model's rounding."""
        self._predictor, self.most = predictor, min(most, predictor.fixed_batch or most)
        self._length_axes: list[list[int]] | None = None  # of each output, if rows may be padded
        if self.most > 1 and not self._rows_are_independent(example, tolerance):
            self.most = 1
        if self.most > 1 and all(array.ndim == 1 for array in example.values()):
            with suppress(Exception):  # the model takes only one length, or has no mask
                self._length_axes = self._padded_axes(example, min(tolerance, _PADDING_ROUNDING))

    @property
    def method(self) -> str:
        return "off" if self.most == 1 else "padded" if self._length_axes else "equal shapes"

    def run(self, rows: list[Inputs]) -> list[list[Array]]:
        """Return the outputs of each row, in their order."""
        outputs: dict[int, list[Array]] = {}
        for numbers in self._batches(rows):
            outputs |= zip(numbers, self._run([rows[number] for number in numbers]), strict=True)
        return [outputs[number] for number in range(len(rows))]

    def _batches(self, rows: list[Inputs]) -> Iterator[list[int]]:
        shapes = [[array.shape for array in row.values()] for row in rows]
        batch: list[int] = []
        for number in sorted(range(len(rows)), key=shapes.__getitem__):
            if batch and (len(batch) == self.most or not self._fits(rows[batch[0]], rows[number])):
                yield batch
                batch = []
            batch.append(number)
        yield from [batch] if batch else []

    def _fits(self, shortest: Inputs, row: Inputs) -> bool:
        if self._length_axes:
            return len(row[_MASK]) <= max(2 * len(shortest[_MASK]), _FREE_PADDING)
        return all(row[name].shape == array.shape for name, array in shortest.items())

    def _run(self, rows: list[Inputs]) -> list[list[Array]]:
        if not self._length_axes:
            return self._predictor.run(rows)
        padded = self._predictor.run([_padded(row, len(rows[-1][_MASK])) for row in rows])
        return [
            _cut(own, self._length_axes, len(row[_MASK]))
            for own, row in zip(padded, rows, strict=True)
        ]

    def _rows_are_independent(self, row: Inputs, tolerance: float) -> bool:
        """They are not with dynamic int8, which takes its ranges from the whole batch."""
        with suppress(Exception):  # its first axis is no batch
            run, other = self._predictor.run, {name: _altered(array) for name, array in row.items()}
            together = run([row, other])
            return self._predictor.has_batch_axis and all(
                _error(own, run([alone, alone])[0]) <= _UNCHANGED
                and _error(own, run([alone])[0]) <= tolerance
                for own, alone in zip(together, (row, other), strict=True)
            )
        return False

    def _padded_axes(self, row: Inputs, tolerance: float) -> list[list[int]] | None:
        """Find the outputs' axes that grow with the padding, if it changes nothing else."""
        length = len(row[_MASK])
        with_zeros = _padded(row, length + _TRIAL_PADDING)
        with_tokens = {
            name: np.resize(array, length + _TRIAL_PADDING) for name, array in row.items()
        }
        [alone] = self._predictor.run([row])
        both = self._predictor.run([with_zeros, with_tokens | {_MASK: with_zeros[_MASK]}])
        axes = [
            np.flatnonzero(np.not_equal(short.shape, long.shape)).tolist()
            for short, long in zip(alone, both[0], strict=True)
        ]
        first, second = (_cut(outputs, axes, length) for outputs in both)
        is_ignored = _error(first, second) <= _UNCHANGED and _error(first, alone) <= tolerance
        return axes if is_ignored else None


def _padded(row: Inputs, length: int) -> Inputs:
    return {name: np.pad(array, (0, length - len(array))) for name, array in row.items()}


def _cut(outputs: list[Array], axes: list[list[int]], length: int) -> list[Array]:
    return [
        output[tuple(slice(length if at in own else None) for at in range(output.ndim))]
        for output, own in zip(outputs, axes, strict=True)
    ]


def _altered(array: Array) -> Array:
    """Make another valid input of the same shape."""
    flipped = np.flip(array, -1) if array.ndim else array
    return (flipped * 0.5).astype(array.dtype) if array.dtype.kind == "f" else flipped


def _error(outputs: list[Array], expected: list[Array]) -> float:
    return max(
        relative_error(a, b) if np.asarray(a).dtype.kind == "f" else 1.0 - np.array_equal(a, b)
        for a, b in zip(outputs, expected, strict=True)
    )
