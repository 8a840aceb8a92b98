"""The batches on which a quantiser is calibrated."""

import math
from collections.abc import Iterator

from harness.inputs import generate
from harness.protocol.tensors import Array
from harness.tasks import Convert

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 128


class CalibrationBatches:
    """The user's own samples where there are any, and otherwise random ones."""

    def __init__(self, task: Convert) -> None:
        self._task = task
        found = [generate.values(item, task.dims, task.seed) for item in task.inputs]
        self._given = min(max((values.samples for values in found), default=0), _MOST_SAMPLES)
        self._batches = math.ceil((self._given or _RANDOM_SAMPLES) / task.dims.get("batch", 1))

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[dict[str, Array]]:
        task = self._task
        first = 0 if self._given else 1  # random values other than those that will be checked
        for turn in range(first, first + self._batches):
            yield generate.arrays(task.inputs, task.dims, task.seed, turn)

    @property
    def note(self) -> str:
        if self._given:
            return f"int8 was calibrated on {self._given} of the given samples"
        return (
            "int8 was calibrated on random data only, so its error says little about real inputs; "
            "give `file` or `images`"
        )
