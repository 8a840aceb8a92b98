"""Score a model's data in a worker that has sent its result, and choose what to score it by."""

import re
from pathlib import Path

import numpy as np

from harness.orchestrator.work import Scoring, infer
from harness.protocol.failures import describe
from harness.protocol.tensors import Array, Inputs
from harness.results.records import Scores
from harness.system.processes.process import Process
from harness.system.stopped import InvalidModelError, StoppedError
from harness.tasks import Dataset, Tensor
from harness.worker import tensors
from harness.worker.scoring import CHANGED, SCORE, WEIGHT, score

_CLASS_SCORES = re.compile("logit|prob|class", re.IGNORECASE)
_EMBEDDINGS = re.compile("embed|hidden|feature|pool", re.IGNORECASE)
_FEW_CLASSES, _IMAGENET_CLASSES = 100, 1000  # an output of another width is taken for an embedding


def run_scoring(process: Process, scoring: Scoring, host: str = "python") -> Array:
    """A row for each sample, as worker/scoring.py writes it."""
    process.worked, process.phase = 0, "score"
    if host == "python":
        (process.folder / "scoring.json").write_text(scoring.model_dump_json(), encoding="utf-8")
        process.send("score")
        while not process.wait_for("scored")["all"]:
            process.worked = 0  # the timeout is for a hang, however many samples there are
    else:
        _through_infer(process, scoring)
    return read_scores(process.folder / "scores.bin")


def read_scores(file: Path) -> Array:
    return np.fromfile(file).reshape(-1, 3)


def tally(table: Array, scoring: Scoring) -> Scores:
    """A cell's samples against the reference's."""
    assert scoring.scores
    before = read_scores(scoring.scores.file)[:, SCORE]
    weights = table[:, WEIGHT] / max(table[:, WEIGHT].mean(), 1e-9)  # by their tokens or pixels
    lost = (before - table[:, SCORE]) * weights
    return Scores(
        metric=scoring.metric,
        samples=len(table),
        reference=before @ weights,
        lost=lost[lost > 0].sum(),
        gained=abs(lost[lost < 0].sum()),
        changed=table[:, CHANGED] @ weights,
    )


def with_metric(scoring: Scoring, dataset: Dataset, outputs: list[Tensor]) -> Scoring:
    """From the reference's outputs for the first part. Raises where labels do not fit them."""
    if scoring.function:
        return scoring.model_copy(update={"metric": scoring.function[1]})
    labels = scoring.parts[0].labels
    named = [at for at, each in enumerate(outputs) if _CLASS_SCORES.search(each.name)]
    pooled = [at for at, each in enumerate(outputs) if "sentence" in each.name]
    place = next(iter(named or pooled), 0)
    output, (_, *shape) = outputs[place], outputs[place].shape or [0]
    if output.shape[:1] != [scoring.batch_size] or output.dtype == "string":
        raise _misfit(output, "has no row of numbers for each sample")
    axis = None if "float" not in output.dtype else 1 if len(shape) == 3 else len(shape)
    if labels is None:
        width = shape[0] if len(shape) == 1 and not _EMBEDDINGS.search(output.name) else 0
        classifies = (
            named or axis is None or 1 < width <= _FEW_CLASSES or width == _IMAGENET_CLASSES
        )
        metric = (
            "agreement" if classifies and (axis is None or max(shape, default=1) > 1) else "cosine"
        )
        return scoring.model_copy(update={"metric": metric, "output": place, "class_axis": axis})
    wanted = labels.shape[1:]
    if axis is None:
        if np.prod(shape) != np.prod(wanted):
            raise _misfit(output, f"does not fit labels of shape {wanted}")
        return scoring.model_copy(update={"metric": "accuracy", "output": place})
    fitting = [at + 1 for at in range(len(shape)) if [*shape[:at], *shape[at + 1 :]] == wanted]
    if not fitting or output.shape[axis := axis if axis in fitting else fitting[0]] < 2:
        raise _misfit(output, f"has no score for each class, for labels of shape {wanted}")
    classes = output.shape[axis]
    if (highest := dataset.highest_label) and highest[0] >= classes:
        problem = (
            f"{highest[1]}: unknown label {highest[0]}; the model's go from 0 to {classes - 1}"
        )
        raise InvalidModelError(problem, "data", "label")
    found = {"metric": "accuracy", "output": place, "class_axis": axis, "classes": classes}
    return scoring.model_copy(update=found)


def _misfit(output: Tensor, problem: str) -> InvalidModelError:
    advice = "give `data` a `metric: file.py:function`"
    return InvalidModelError(f"the output {output.name} {output.shape} {problem}; {advice}", "data")


def _through_infer(process: Process, scoring: Scoring) -> None:
    """A native host only runs batches, so the scoring is done here."""
    dtypes = {each.name: each.dtype for each in scoring.parts[0].inputs}

    def run(inputs: Inputs) -> list[tuple[str, Array]]:
        written = [
            tensors.write(name, array, process.folder / f"sample-{at}.bin")
            | {"dtype": dtypes[name]}
            for at, (name, array) in enumerate(inputs.items())
        ]
        given = [Tensor.model_validate(each).within(process.folder) for each in written]
        return [(each.name, tensors.read(each.model_dump())) for each in infer(process, given)]

    try:
        for _ in score(scoring.model_dump(mode="json"), run, process.folder):
            pass
    except (StoppedError, OSError):
        raise
    except Exception as error:  # the user's metric
        raise StoppedError(**describe(error), phase="score") from error
