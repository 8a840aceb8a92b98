"""Choose what a model's data are scored by, from their labels and the reference's outputs."""

import math
import re
from typing import Any

import numpy as np

from harness.orchestrator.scoring import read_scores
from harness.orchestrator.work import Scoring
from harness.results.quality import WER
from harness.system.stopped import InvalidModelError
from harness.tasks import Dataset, Tensor
from harness.worker import tensors
from harness.worker.scoring import SCORE, WEIGHT

_CLASS_SCORES = re.compile("logit|prob|class", re.IGNORECASE)
_EMBEDDINGS = re.compile("embed|hidden|feature|pool", re.IGNORECASE)
_FEW_CLASSES, _IMAGENET_CLASSES = 100, 1000  # an output of another width is taken for an embedding
_NEAR_CHANCE = 1.2


def with_metric(
    scoring: Scoring, dataset: Dataset, outputs: list[Tensor], more: list[list[Tensor]]
) -> Scoring | None:
    """`outputs` are for the first part, and `more` for other batches. None where no metric fits."""
    if scoring.function:
        return scoring.model_copy(update={"metric": scoring.function[1]})
    if scoring.generates:
        return scoring.model_copy(update={"metric": WER if scoring.tokenizer else "agreement"})
    named = [at for at, each in enumerate(outputs) if _CLASS_SCORES.search(each.name)]
    pooled = [at for at, each in enumerate(outputs) if "sentence" in each.name]
    place = next(iter(named or pooled), 0)
    output, labels = outputs[place], scoring.parts[0].labels
    by_sample = output.shape[:1] == [scoring.batch_size] and output.dtype != "string"
    if labels and not by_sample:
        raise _misfit(output, "has no row of numbers for each sample")
    if labels:
        found = _accuracy(output, labels.shape[1:], dataset, [each[place] for each in more])
    else:
        found = _without_labels(output) if by_sample else {}
    return scoring.model_copy(update={"output": place, **found}) if found else None


def notes_on(scoring: Scoring | None) -> list[str]:
    """What a reader of the quality should know. With None, the data could not be scored."""
    if scoring is None or scoring.scores is None:
        return ["quality was not measured; give `data` labels, or a `metric` of your own"]
    if scoring.metric != "accuracy" or not scoring.classes:
        return []
    table = read_scores(scoring.scores.file)
    accuracy = table[:, SCORE] @ table[:, WEIGHT] / max(1, table[:, WEIGHT].sum())
    if accuracy > _NEAR_CHANCE / scoring.classes:
        return []
    return ["the reference is hardly better than chance: check the labels and the preprocessing"]


def _without_labels(output: Tensor) -> dict[str, Any]:
    shape = output.shape[1:]
    if "float" not in output.dtype:
        return {"metric": "agreement"}
    if math.prod(shape) < 2:  # the cosine of two numbers is 1, however far apart they are
        return {}
    width = shape[0] if len(shape) == 1 and not _EMBEDDINGS.search(output.name) else 0
    named = _CLASS_SCORES.search(output.name) and output.shape[_usual_axis(shape)] > 1
    if named or 0 < width <= _FEW_CLASSES or width == _IMAGENET_CLASSES:
        return {"metric": "agreement", "class_axis": _usual_axis(shape)}
    return {"metric": "cosine"}


def _accuracy(
    output: Tensor, wanted: list[int], dataset: Dataset, more: list[Tensor]
) -> dict[str, Any]:
    shape = output.shape[1:]
    one_each = math.prod(shape) == math.prod(wanted)
    fitting = [at + 1 for at in range(len(shape)) if [*shape[:at], *shape[at + 1 :]] == wanted]
    if "float" not in output.dtype and one_each:
        return {"metric": "accuracy"}
    found: dict[str, Any]
    if one_each:  # a binary classifier's probability, or its logit
        values = np.concatenate([tensors.read(t.model_dump()).ravel() for t in (output, *more)])
        is_logit = "logit" in output.name.lower() or values.min() < 0 or values.max() > 1
        found = {"threshold": 0 if is_logit else 0.5, "classes": 2}
    elif fitting and "float" in output.dtype:
        axis = _usual_axis(shape) if _usual_axis(shape) in fitting else fitting[0]
        found = {"class_axis": axis, "classes": output.shape[axis]}
    else:
        raise _misfit(output, f"has no score for each class, for labels of shape {wanted}")
    _check_labels(dataset, found["classes"])
    return {"metric": "accuracy", **found}


def _check_labels(dataset: Dataset, classes: int) -> None:
    folders = len(dataset.preprocessing.classes)
    if dataset.classes_by_order and folders != classes:
        raise InvalidModelError(
            f"the model has {classes} classes and no names for them, so {folders} folders cannot "
            "be matched by their order; add the missing ones, or name each by its class's number"
        )
    if (highest := dataset.highest_label) and highest[0] >= classes:
        known = f"the model's go from 0 to {classes - 1}"
        raise InvalidModelError(f"{highest[1]}: unknown label {highest[0]}; {known}")


def _usual_axis(shape: list[int]) -> int:
    """Classes come first in a picture's output, and otherwise last."""
    return 1 if len(shape) == 3 else len(shape)


def _misfit(output: Tensor, problem: str) -> InvalidModelError:
    advice = "give `data` a `metric: file.py:function`"
    return InvalidModelError(f"the output {output.name} {output.shape} {problem}; {advice}")
