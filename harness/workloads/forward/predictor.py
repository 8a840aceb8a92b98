"""Answer a sample in a deployment, with the preprocessing and the task that were scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from harness.data.preprocessing import by_input
from harness.protocol.tensors import Array, Inputs
from harness.shipped.answerer import Answerer, Sample
from harness.tasks.task import Row, Task
from harness.worker.sketches import Sketch, as_arrays, sketch


class Encoded(NamedTuple):
    sample: Sample  # with its file decoded
    rows: list[Row]  # whose inputs have no batch axis


@dataclass
class Predictor(Answerer):
    infer: Callable[[Inputs], list[Any]]
    medium: Any
    preprocess: Callable[..., Any]
    task: Task | None  # None where it is unknown, so that the answer is the raw output
    value_count: int | None
    axes: dict[str, list[int | str]]  # of the inputs that a sample fills, without the batch's
    types: dict[str, str]
    constants: dict[str, Any]  # the inputs that have a fixed value
    shapes: dict[str, list[int]]  # of the constants that have no batch axis
    fixed_batch: int | None = None
    has_batch_axis: bool = True  # or else a sample is the model's inputs as they are

    def __call__(self, *sample: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        encoded = self.encode(*sample, **options)
        return self.answer(encoded, [self.run([row.inputs])[0] for row in encoded.rows])

    def encode(self, *sample: Any, **options: Any) -> Encoded:
        sample = self.medium.decode(*sample)
        rows = (self.task or Task()).encode(self.preprocess, *sample, **options)
        return Encoded(sample, [Row(self._fitted(row.inputs), row.context) for row in rows])

    def run(self, rows: list[Inputs]) -> list[list[Array]]:
        """Run rows of one shape as a batch, and return the outputs of each."""
        size, task = self.fixed_batch or len(rows), self.task or Task(outputs=None)
        outputs = as_arrays(self._infer(self._batch((rows * size)[:size])))
        # Copied, since a runtime may write its next outputs into the same memory.
        wanted = [outputs[at].copy() for at in task.outputs or range(len(outputs))]
        return task.rows_of(wanted, size)[: len(rows)] if self.has_batch_axis else [wanted]

    def answer(self, encoded: Encoded, outputs: list[list[Array]]) -> tuple[Any, dict[str, Any]]:
        if self.task is None:
            return outputs[0] if outputs[0][1:] else outputs[0][0], {}
        pairs = zip(outputs, encoded.rows, strict=True)
        prediction = self.task.combine([self.task.decode(own, row.context) for own, row in pairs])
        return self.task.answer(prediction, *encoded.sample), self.task.details(outputs[0])

    def batches_of(self, sample: Sample, size: int) -> list[Inputs]:
        return [self._batch([row.inputs] * size) for row in self.encode(*sample).rows]

    def sketch(self, inputs: Inputs) -> Sketch:
        return sketch(self._infer(inputs))

    def _infer(self, inputs: Inputs) -> list[Any]:
        getattr(self.infer, "reset_state", lambda: None)()
        return self.infer(inputs)

    def _fitted(self, preprocessed: Any) -> Inputs:
        arrays = by_input(preprocessed, {name: 1 + len(axes) for name, axes in self.axes.items()})
        sizes = {
            a: n
            for name in arrays
            for a, n in zip(self.axes[name], arrays[name].shape, strict=False)
        }
        for name, axes in self.axes.items():
            if name in self.constants:
                shape = [sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in axes]
                arrays[name] = np.broadcast_to(self.constants[name], shape)
            elif name not in arrays:
                raise ValueError(f"the sample lacks the input {name}")
            elif arrays[name].ndim != len(axes):
                given = list(arrays[name].shape)
                raise ValueError(f"one sample's {name} has the axes {axes}, not {given}")
        return {name: arrays[name].astype(self.types[name]) for name in self.axes}

    def _batch(self, rows: list[Inputs]) -> Inputs:
        batch = {
            name: np.full(shape, self.constants[name], self.types[name])
            for name, shape in self.shapes.items()
        }
        for name in self.axes:
            batch[name] = (
                np.stack([row[name] for row in rows]) if self.has_batch_axis else rows[0][name]
            )
        return {name: batch[name] for name in self.types}
