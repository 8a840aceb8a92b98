"""Run a model's data through a worker that has sent its result, and keep the answers."""

import json
import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.build.workers import infer
from harness.protocol.failures import CellError
from harness.protocol.job import FORCED
from harness.protocol.tensors import Array
from harness.quality.scorers import FunctionScorer, Scorer, TokenScorer
from harness.quality.scoring import Scoring
from harness.quality.user_metric import SAMPLES
from harness.system.processes.process import OWN_PYTHON, Process
from harness.tensors import Tensor

Batches = list[list[Array]]  # the outputs of each

# One request to the worker stays within these, so that memory is bounded and a hang is noticed.
_CHUNK_BYTES, _CHUNK_SECONDS, _MOST_BATCHES = 2**23, 1, 1024


def collect_answers(
    process: Process, scoring: Scoring, out: Path, host: str = "python", any_batch: bool = False
) -> list[Tensor]:
    """Write each part's answers into `out`. With `any_batch`, a last batch need not be filled."""
    scorer, size, written = scoring.scorer, scoring.batch_size, []
    any_batch = any_batch and not isinstance(scorer, FunctionScorer)
    process.phase = "score"
    with _answering(scorer, size, process.timeout) as answer:
        for number, part in enumerate(scoring.split.parts):
            inputs, file = list(part.inputs), out / f"answers-{number}.bin"
            if isinstance(scorer, TokenScorer) and scoring.expected:
                inputs.append(scoring.expected[number].replace(name=FORCED))
            done, step = 0, size
            with file.open("wb") as stream:
                while count := min(step, part.count - done):
                    started = time.perf_counter()
                    filled = count if any_batch else math.ceil(count / size) * size
                    given = [_slice(t, done, count, filled, process.folder) for t in inputs]
                    batches = _run(process, given, size, scorer.output, host)
                    labels = part.labels.rows(done, count) if part.labels else None
                    answers = answer(batches, count, labels).reshape(count, -1)
                    stream.write(answers.tobytes())
                    step = size * _next_count(given, batches, time.perf_counter() - started)
                    done += count
            shape = [done, answers.shape[1]]
            written.append(Tensor(name="answers", dtype=answers.dtype.name, shape=shape, file=file))
    return written


def first_batch(process: Process, inputs: list[Tensor], size: int) -> list[Tensor]:
    """Run a batch that repeats the first sample."""
    return infer(process, [_slice(tensor, 0, 1, size, process.folder) for tensor in inputs])


def _slice(tensor: Tensor, start: int, count: int, filled: int, folder: Path) -> Tensor:
    file = folder / f"samples-{tensor.file.name}"
    tensor.rows(start, count)[np.arange(filled) % count].tofile(file)
    return Tensor(
        name=tensor.name, dtype=tensor.dtype, shape=[filled, *tensor.shape[1:]], file=file
    )


def _run(
    process: Process, inputs: list[Tensor], size: int, output: int | None, host: str
) -> Batches:
    if host != "python":  # it runs one batch a request
        batches = (
            infer(process, [_slice(t, start, size, size, process.folder) for t in inputs])
            for start in range(0, inputs[0].shape[0], size)
        )
        return [[t.read() for t in (b if output is None else [b[output]])] for b in batches]
    described = [tensor.model_dump(mode="json") for tensor in inputs]
    request = {"inputs": described, "batch_size": size, "output": output}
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
def _answering(
    scorer: Scorer, size: int, timeout: float
) -> Iterator[Callable[[Batches, int, Array | None], Array]]:
    """Give the function that turns some batches' outputs into the answers of their samples."""
    if not isinstance(scorer, FunctionScorer):
        yield lambda batches, count, _: scorer.answers(_joined(batches)[:count])
        return
    launcher = replace(OWN_PYTHON, after=("harness.quality.user_metric",))
    with Process(launcher, {"file": scorer.file, "name": scorer.metric}, timeout) as metric:

        def answer(batches: Batches, count: int, labels: Array | None) -> Array:
            samples = [
                # An output may have no row for each sample, such as a list of boxes.
                [array[row] if array.shape[:1] == (size,) else array for array in batch]
                for batch in batches
                for row in range(size)
            ]
            given = [None] * count if labels is None else list(labels)
            given = [json.loads(label) if isinstance(label, str) else label for label in given]
            pairs = list(zip(samples, given, strict=False))
            (metric.folder / SAMPLES).write_bytes(pickle.dumps(pairs))
            return np.array(metric.ask("score", "scores")["scores"])

        yield answer


def _joined(batches: Batches) -> Array:
    try:
        return np.concatenate([output for [output] in batches])
    except ValueError:
        reason = "on the data, the shape of its output changes from one sample to the next"
        raise CellError(reason, phase="score") from None
