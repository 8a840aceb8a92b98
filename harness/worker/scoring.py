"""Run a model on stored samples, untimed, and score each one."""

import json
import math
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.protocol.failures import RefusalError
from harness.protocol.tensors import Array, Inputs
from harness.worker import tensors

Run = Callable[[Inputs], list[tuple[str, Array]]]

# scores.bin has a row of these for each sample, and answers.bin what the model answered.
SCORE, CHANGED, WEIGHT = range(3)
VOID = 255  # the usual label of a pixel that has no class
_CHUNK_BYTES = 2**23
_SAME_DIRECTION = 0.99  # the cosine below which an embedding counts as changed


def score(plan: Mapping[str, Any], run: Run, folder: Path) -> Iterator[None]:
    """`plan` is an orchestrator's Scoring. It yields now and then, as a sign of life."""
    custom = _function(*plan["function"]) if plan["function"] else None
    with ExitStack() as files:
        answers, scores = (
            files.enter_context((folder / n).open("wb")) for n in ("answers.bin", "scores.bin")
        )
        expected = (
            files.enter_context(Path(plan["answers"]["file"]).open("rb"))
            if plan["answers"]
            else None
        )
        for part in plan["parts"]:
            texts = tensors.read(part["labels"]) if _holds_text(part["labels"]) else None
            done = 0
            for outputs in _outputs(part["inputs"], plan, run, every=bool(custom)):
                count = len(outputs[0])
                labels = texts if texts is None else texts[done:][:count]
                if part["labels"] and texts is None:
                    labels = _rows(part["labels"], done, count)
                found, table = _judged(plan, outputs, labels, expected, custom)
                answers.write(found.tobytes())
                scores.write(table.tobytes())
                done += count
                yield


def _outputs(
    inputs: list[dict[str, Any]], plan: Mapping[str, Any], run: Run, every: bool
) -> Iterator[list[Array]]:
    """Of many batches at a time, since judging each alone costs more than a small model does."""
    total, size = inputs[0]["shape"][0], plan["batch_size"]
    step = size * max(1, min(256, _CHUNK_BYTES // (4 * size * sum(map(_row_size, inputs)))))
    for start in range(0, total, step):
        count = min(step, total - start)
        filled = np.arange(count if plan["any_batch"] else math.ceil(count / size) * size) % count
        arrays = {each["name"]: _rows(each, start, count)[filled] for each in inputs}
        pending: list[list[Array]] = []
        for at in range(0, count, size):
            named = run({name: array[at : at + size] for name, array in arrays.items()})
            chosen = named if every else [named[plan["output"]]]
            pending.append(
                [array[: count - at].copy() for _, array in chosen]
            )  # buffers are reused
            if at + size >= count or len(pending) * pending[0][0].nbytes > _CHUNK_BYTES:
                yield [np.concatenate(each) for each in zip(*pending, strict=True)]
                pending = []


def _judged(
    plan: Mapping[str, Any],
    outputs: list[Array],
    labels: Any,
    expected: IO[bytes] | None,
    custom: Callable[..., Any] | None,
) -> tuple[Array, Array]:
    count, table = len(outputs[0]), np.ones((len(outputs[0]), 3))
    if custom:
        values = [
            _custom(custom, [each[row] for each in outputs], labels, row) for row in range(count)
        ]
        found: Array = np.array(values, np.float64)
    elif plan["metric"] == "cosine":
        found = outputs[0].astype(np.float32)
    elif plan["threshold"] is not None:
        found = (outputs[0] > plan["threshold"]).astype(np.int32)
    else:
        axis = plan["class_axis"]
        found = (outputs[0] if axis is None else outputs[0].argmax(axis)).astype(np.int32)
    found = found.reshape(count, -1)
    before = np.frombuffer(expected.read(found.nbytes), found.dtype) if expected else found
    if before.size != found.size:
        raise RefusalError("on the data, its outputs have other shapes than the reference's")
    before = before.reshape(found.shape)
    if plan["metric"] == "cosine":
        table[:, SCORE] = _cosines(found, before)
        table[:, CHANGED] = table[:, SCORE] < _SAME_DIRECTION
    elif custom:
        table[:, SCORE], table[:, CHANGED] = found[:, 0], ~np.isclose(found, before)[:, 0]
    else:
        truth = before if labels is None else labels.reshape(found.shape)
        void = found.shape[1] > 1 and labels is not None and (plan["classes"] or 0) <= VOID
        counted = (truth >= 0) & ~(void & (truth == VOID)) if labels is not None else truth == truth
        table[:, WEIGHT] = counted.sum(axis=1)
        table[:, SCORE] = ((found == truth) & counted).sum(axis=1) / np.maximum(1, table[:, WEIGHT])
        table[:, CHANGED] = ((found != before) & counted).sum(axis=1) / np.maximum(
            1, table[:, WEIGHT]
        )
    return found, table


def _cosines(found: Array, before: Array) -> Array:
    a, b = found.astype(np.float64), before.astype(np.float64)
    with np.errstate(all="ignore"):
        cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return np.where((found == before).all(axis=1), 1, np.nan_to_num(cosines).clip(0, 1))


def _function(file: str, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(Path(file).parent))
    if (function := runpy.run_path(file).get(name)) is None:
        raise RefusalError(f"{Path(file).name} has no {name}")
    return function  # type: ignore[no-any-return]


def _custom(metric: Callable[..., Any], outputs: list[Array], labels: Any, row: int) -> float:
    label = None if labels is None else labels[row]
    value = float(metric(outputs, json.loads(label) if isinstance(label, str) else label))
    if not 0 <= value <= 1:
        raise RefusalError(f"the metric gave {value:g}, and must give a score from 0 to 1")
    return value


def _holds_text(tensor: Mapping[str, Any] | None) -> bool:
    return bool(tensor and tensor["dtype"] == "string")


def _row_size(tensor: Mapping[str, Any]) -> int:
    return max(1, math.prod(tensor["shape"][1:]))


def _rows(tensor: Mapping[str, Any], start: int, count: int) -> Array:
    dtype = np.dtype("uint16" if tensor["dtype"] == "bfloat16" else tensor["dtype"])
    size = math.prod(tensor["shape"][1:])
    values = np.fromfile(tensor["file"], dtype, count * size, offset=start * size * dtype.itemsize)
    return values.reshape(count, *tensor["shape"][1:])
