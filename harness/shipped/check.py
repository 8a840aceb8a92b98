"""Check that a deployment answers its stored samples as the measured cell did."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from harness.protocol.tensors import Inputs
from harness.shipped.answerer import Answerer
from harness.worker.sketches import Sketch, sketch

CHECK_FILE = "check.json"
_ANSWER_SLACK = 5  # a score or a box may move by more than the outputs that it comes from
_MOST_TEXTS = 32


def check(answerer: Answerer, timed: Inputs, folder: Path, record: bool = False) -> str:
    """Raise ValueError at a difference. With `record`, store the answers for later checks."""
    stored = json.loads((folder / CHECK_FILE).read_bytes())
    if not (stored["outputs"] or record):
        raise ValueError("the results held no outputs of this cell, so nothing can be checked")
    tolerance, samples = stored["tolerance"], stored["samples"]
    pairs = [(answerer.sketch(timed), stored["outputs"])] if stored["outputs"] else []
    for entry in samples:
        batches = answerer.batches_of(answerer.from_request(entry["input"]), stored["batch"])
        rows = zip(batches, entry["outputs"], strict=False)
        pairs += [(answerer.sketch(batch), expected) for batch, expected in rows if expected]
    if (error := _error_of(pairs)) > tolerance:
        raise ValueError(
            f"its outputs differ from the measured ones by {error:.2g}, "
            f"and the limit is {tolerance:.2g}"
        )
    for number, entry in enumerate(samples, 1):
        answer = outline(answerer(*answerer.from_request(entry["input"]))[0])
        if not is_alike(answer, expected := entry.setdefault("answer", answer), tolerance):
            raise ValueError(f"it answers sample {number} with {answer}, and not with {expected}")
    if record:
        (folder / CHECK_FILE).write_text(json.dumps(stored), encoding="ascii")
    return f"ok: it answers as the measured cell did, with an error of {error:.2g}"


def relative_error(values: Any, expected: Any) -> float:
    values, expected = np.asarray(values, np.float64), np.asarray(expected, np.float64)
    if values.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(values - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def outline(answer: Any) -> dict[str, list[Any]]:
    """Reduce an answer to its first texts and a few of its numbers, since it may be large."""
    texts: list[str] = []
    numbers = [np.zeros(0)]

    def add(value: Any) -> None:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            add(list(value.values()))
        elif isinstance(value, list) and not (value and isinstance(value[0], int | float)):
            for item in value:
                add(item)
        else:
            try:
                numbers.append(np.ravel(np.asarray(value, np.float64)))
            except (TypeError, ValueError):  # numbers and texts side by side
                for item in value:
                    add(item)

    add(json.loads(json.dumps(answer, default=lambda array: array.tolist())))
    return {"texts": texts[:_MOST_TEXTS], "numbers": sketch([np.concatenate(numbers)])[0]}


def is_alike(answer: dict[str, Any], expected: dict[str, Any], tolerance: float) -> bool:
    error = relative_error(answer["numbers"], expected["numbers"])
    return answer["texts"] == expected["texts"] and error <= _ANSWER_SLACK * tolerance


def _error_of(pairs: list[tuple[Sketch, Sketch]]) -> float:
    """Return the largest error of any output, over all runs together."""
    if any([*map(len, ours)] != [*map(len, theirs)] for ours, theirs in pairs):
        return np.inf
    pooled: dict[int, tuple[list[float], list[float]]] = {}
    for ours, theirs in pairs:
        for position, values in enumerate(ours):
            pooled.setdefault(position, ([], []))[0].extend(values)
            pooled[position][1].extend(theirs[position])
    return max((relative_error(*pair) for pair in pooled.values()), default=0)
