"""List the runs whose outputs a cell records, so that its deployment can be checked on them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from harness import digests
from harness.build.cells import PreparedColumn
from harness.build.workers import sketch
from harness.protocol.failures import CellError
from harness.system.processes.process import Process
from harness.tensors import Tensor
from harness.worker import tensors
from harness.worker.sketches import Sketch


def key_of(inputs: list[Tensor]) -> str:
    """Name a run by its inputs, so that a sketch is never held against those of another."""
    return digests.of_values([digests.file_digest(tensor.file) for tensor in inputs])[:16]


def example_rows(column: PreparedColumn) -> list[list[list[Tensor]]]:
    """List the rows of inputs of each stored sample."""
    return column.answering.requests.examples if column.answering.requests else []


def record_sketches(process: Process, column: PreparedColumn) -> dict[str, Sketch]:
    """Sketch the first timed inputs and each example's rows, unless the model is random."""
    timed, sketches = column.groups[0].inputs, dict[str, Sketch]()
    with suppress(CellError):  # a runtime that is tied to its inputs
        first = sketch(process, timed)
        if column.random or not (column.workload.uses_decoder or _repeats(process, column, first)):
            return {}
        sketches[key_of(timed)] = first
        for row in (row for rows in example_rows(column) for row in rows):
            sketches[key_of(row)] = sketch(process, _as_batch(row, timed, process.folder))
    return sketches


def _repeats(process: Process, column: PreparedColumn, first: Sketch) -> bool:
    """With a reference, it is known already whether the model is random."""
    return not column.unchecked or sketch(process, column.groups[0].inputs) == first


def _as_batch(row: list[Tensor], timed: list[Tensor], folder: Path) -> list[Tensor]:
    """Fill a batch with one row. The inputs that no sample fills stay as they were timed."""
    own, batch = {tensor.name: tensor.read() for tensor in row}, list(timed)
    for at, tensor in enumerate(timed):
        if tensor.name in own:
            rows, file = np.repeat(own[tensor.name], tensor.shape[0], 0), f"example-{at}.bin"
            batch[at] = Tensor(**tensors.write(tensor.name, rows, folder / file)).within(folder)
    return batch
