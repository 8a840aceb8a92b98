"""Run a model's data through a worker that has sent its result, and keep the answers."""

import json
import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.build.workers import infer
from harness.protocol.failures import CellError
from harness.protocol.job import FORCED
from harness.protocol.tensors import Array
from harness.quality.scoring import Scoring
from harness.quality.user_metric import SAMPLES
from harness.system.processes.process import OWN_PYTHON, Process
from harness.tasks.task import Task
from harness.tensors import Answers, Tensor, as_bytes, reading_values, write_value

Batches = list[list[Array]]  # the outputs of each
_Decoder = Callable[[list[list[Array]], int, int], list[Any]]  # of rows, given their part and start

# One request to the worker stays within these, so that memory is bounded and a hang is noticed.
_CHUNK_BYTES, _CHUNK_SECONDS, _MOST_BATCHES = 2**23, 1, 1024


def collect_answers(
    process: Process, scoring: Scoring, out: Path, host: str = "python", any_batch: bool = False
) -> Answers:
    """Write what is decoded from each row into `out`. With `any_batch`, none need be filled."""
    task, size, starts = scoring.build_task(), scoring.batch_size, list[list[int]]()
    process.phase = "score"
    with _decoding(scoring, process.timeout) as decode, (out / "answers.bin").open("wb") as file:
        for number, part in enumerate(scoring.split.parts):
            inputs = [*part.inputs, *_forced_tokens(scoring, number, process.folder)]
            done, step = 0, size
            starts.append([])
            while count := min(step, part.count - done):
                started = time.perf_counter()
                filled = count if any_batch else math.ceil(count / size) * size
                given = [_slice(t, done, count, filled, process.folder) for t in inputs]
                batches = _run(process, given, scoring, task, host)
                sizes = (min(size, filled - start) for start in range(0, filled, size))
                rows = [
                    row for pair in zip(batches, sizes, strict=True) for row in task.rows_of(*pair)
                ]
                starts[-1] += [
                    write_value(file, value) for value in decode(rows[:count], number, done)
                ]
                step = size * _next_count(given, batches, time.perf_counter() - started)
                done += count
    return Answers(values=as_bytes(out / "answers.bin"), starts=starts)


def first_batch(
    process: Process, inputs: list[Tensor], constants: list[Tensor], size: int
) -> list[Tensor]:
    """Run a batch that repeats the first row."""
    return infer(process, [*(_slice(t, 0, 1, size, process.folder) for t in inputs), *constants])


def _forced_tokens(scoring: Scoring, part: int, folder: Path) -> list[Tensor]:
    """Return the reference's tokens as a further input, if the task feeds them to a cell."""
    if not (scoring.expected and scoring.build_task().is_teacher_forced):
        return []
    with reading_values(scoring.expected.values.file) as read:
        tokens = np.stack([read(start)[0] for start in scoring.expected.starts[part]])
    tokens.tofile(file := folder / "forced.bin")
    return [Tensor(name=FORCED, dtype=tokens.dtype.name, shape=list(tokens.shape), file=file)]


def _slice(tensor: Tensor, start: int, count: int, filled: int, folder: Path) -> Tensor:
    file = folder / f"samples-{tensor.file.name}"
    tensor.rows(start, count)[np.arange(filled) % count].tofile(file)
    return Tensor(
        name=tensor.name, dtype=tensor.dtype, shape=[filled, *tensor.shape[1:]], file=file
    )


def _run(
    process: Process, inputs: list[Tensor], scoring: Scoring, task: Task, host: str
) -> Batches:
    size, constants, wanted = scoring.batch_size, scoring.constants, task.outputs
    if host != "python":  # it runs one batch a request
        batches = (
            infer(
                process,
                [*(_slice(t, start, size, size, process.folder) for t in inputs), *constants],
            )
            for start in range(0, inputs[0].shape[0], size)
        )
        return [[batch[at].read() for at in wanted or range(len(batch))] for batch in batches]
    request = {
        "inputs": [tensor.model_dump(mode="json") for tensor in inputs],
        "constants": [tensor.model_dump(mode="json") for tensor in constants],
        "batch_size": size,
        "outputs": wanted,
        "options": task.request_options(len(scoring.split.samples)),
    }
    (process.folder / "batch.json").write_text(json.dumps(request), encoding="ascii")
    layouts = process.ask("infer_many", "outputs")["batches"]
    with (process.folder / "outputs.bin").open("rb") as file:

        def read(dtype: str, shape: list[int]) -> Array:
            array = np.empty(shape, dtype)
            file.readinto(array.reshape(-1).view(np.uint8).data)
            return array

        return [[read(*layout) for layout in batch] for batch in layouts]


def _next_count(inputs: list[Tensor], batches: Batches, seconds: float) -> int:
    size = sum(tensor.file.stat().st_size for tensor in inputs)
    size += sum(array.nbytes for batch in batches for array in batch)
    growth = min(_CHUNK_BYTES / max(1, size), _CHUNK_SECONDS / max(1e-6, seconds))
    return max(1, min(_MOST_BATCHES, int(len(batches) * growth)))


@contextmanager
def _decoding(scoring: Scoring, timeout: float) -> Iterator[_Decoder]:
    """Give the function that decodes rows: by the task, or into the user's own scores."""
    split, task, own = scoring.split, scoring.build_task(), scoring.user_metric
    assert split.values
    with reading_values(split.values.file) as read:

        def by_task(rows: list[list[Array]], part: int, start: int) -> list[Any]:
            contexts = split.parts[part].contexts[start : start + len(rows)]
            try:
                return [task.decode(row, read(at)) for row, at in zip(rows, contexts, strict=True)]
            except (ValueError, IndexError) as error:
                reason = (
                    f"on the data, its outputs do not fit the task {scoring.task.name}: {error}"
                )
                raise CellError(reason, phase="score") from error

        if not own:
            yield by_task
            return
        labels = {sample.rows[0]: sample.label for sample in split.samples}
        launcher = replace(OWN_PYTHON, after=("harness.quality.user_metric",))
        with Process(launcher, {"file": own.file, "name": own.name}, timeout) as metric:

            def by_user(rows: list[list[Array]], part: int, start: int) -> list[Any]:
                given = (read(labels[part, start + at]) for at in range(len(rows)))
                scalars = [label[()] if isinstance(label, np.ndarray) else label for label in given]
                (metric.folder / SAMPLES).write_bytes(
                    pickle.dumps([*zip(rows, scalars, strict=True)])
                )
                return list(metric.ask("score", "scores")["scores"])

            yield by_user
