"""Settle a task on the reference's outputs, and name one only where they leave no doubt."""

import math

import numpy as np

from harness.quality.errors import channels_by_scale
from harness.tasks.catalog import TaskSpec
from harness.tasks.classification import CLASS_SCORES, EMBEDDINGS, are_probabilities, class_output
from harness.tasks.task import Outputs, misfit, named_output
from harness.tensors import Split

_FEW_CLASSES, _IMAGENET_CLASSES = 100, 1000  # an output of another width is unlikely to be scores
_FROM_OUTPUTS = "from its outputs"


def fitted(
    task: TaskSpec | None, outputs: Outputs, split: Split, labelled: bool, classes: list[str]
) -> TaskSpec | None:
    """Complete a task's settings, or raise ValueError. None means that nothing can be scored."""
    task = task or (_by_labels(outputs, split) if labelled else _by_outputs(outputs, classes))
    if task is None or task.name == "unknown":
        return task
    built = task.build(classes)
    built.fit(outputs, split.labels() if labelled else None)
    return task.with_settings_of(built)


def _by_labels(outputs: Outputs, split: Split) -> TaskSpec:
    """Each label is an array here: a row of flags, a tag for each token, or a mask."""
    output = outputs[class_output(outputs)]
    shape, label = output[1].shape[1:], np.shape(next(split.labels()))
    if len(label) > 1:
        name = "segmentation"
    elif len(shape) == 2 and shape[0] == label[0] and output[1].dtype.kind == "f":
        name = "token_classification"
    elif shape == label and all(np.isin(flags, (0, 1)).all() for flags in split.labels()):
        name = (
            "classification" if all(flags.sum() == 1 for flags in split.labels()) else "multi_label"
        )
    elif math.prod(shape) == label[0] or (len(shape) == 2 and shape[1] == label[0]):
        name = "segmentation"  # of a signal
    else:
        raise misfit(output, f"has no score for each class, for labels of shape {list(label)}")
    return TaskSpec(name=name, origin="from its outputs and labels")


def _by_outputs(outputs: Outputs, classes: list[str]) -> TaskSpec | None:
    position = named_output(outputs, *CLASS_SCORES, "sentence") or 0
    name, output = outputs[position]
    shape, is_float = output.shape[1:], output.dtype.kind == "f"
    is_named = named_output([outputs[position]], *CLASS_SCORES) is not None
    if is_float and len(shape) == 1 and shape[0] > 1:
        if "sentence_embedding" in name:
            return TaskSpec(name="embedding", origin=_FROM_OUTPUTS)
        if is_named or are_probabilities(output) or shape[0] == len(classes):
            return TaskSpec(name="classification", origin=_FROM_OUTPUTS)
    if output.dtype.kind not in "fiub" or (is_float and math.prod(shape) < 2):
        return None  # the cosine of two numbers is 1, however far apart they are
    return unknown(position, name, output, is_named)


def unknown(position: int, name: str, output: np.ndarray, is_named: bool = False) -> TaskSpec:
    """Choose how to compare an output. A cosine would hide a change of its largest value."""
    shape, settings = output.shape[1:], dict[str, object](outputs=[position])
    if output.dtype.kind != "f":
        return TaskSpec(name="unknown", settings=settings | {"by_largest": True})
    axis = 0 if len(shape) == 3 else len(shape) - 1  # classes come first in a picture's output
    channels = None if EMBEDDINGS.search(name) else channels_by_scale(output)
    width = shape[0] if len(shape) == 1 and not (EMBEDDINGS.search(name) or channels) else 0
    if (
        (is_named := is_named and shape[axis] > 1)
        or 0 < width <= _FEW_CLASSES
        or width == _IMAGENET_CLASSES
    ):
        settings |= {"by_largest": True, "axis": axis, "is_named_as_scores": is_named}
    elif channels:
        settings["channels"] = channels[0] - 1, channels[1]
    return TaskSpec(name="unknown", settings=settings)
