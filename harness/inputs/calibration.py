"""The batches on which a quantiser is calibrated."""

import math
from collections.abc import Iterator

from harness.inputs.generate import Feed
from harness.protocol.tensors import Array
from harness.tasks import Convert

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 128


class CalibrationBatches:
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

    def __iter__(self) -> Iterator[dict[str, Array]]:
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
            "give `file` or `images`"
        )
