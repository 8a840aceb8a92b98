"""Semantic segmentation: each pixel has a class."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.classification import Classification, class_output
from harness.tasks.task import Array, Measures, Outputs, Recalls, Row, jackknife, misfit, share

VOID = 255  # the usual label of a pixel that has no class


@dataclass
class Segmentation(Classification):
    name = "segmentation"
    label_kind = "mask"

    class_axis: int = 0

    def encode(self, preprocess: Callable[..., Any], *values: Any) -> list[Row]:
        size = getattr(values[0], "size", None)  # of a picture, whose mask must match it
        return [Row(preprocess(*values), size if isinstance(size, tuple) else None)]

    def decode(self, outputs: list[Array], context: Any) -> Any:
        scores = outputs[0]
        if context and scores.dtype.kind == "f" and scores.ndim == 3 and self.threshold is None:
            return _resized_classes(np.moveaxis(scores, self.class_axis, 0), context)
        mask = self.classes_in(scores)
        mask = mask.squeeze() if mask.ndim > 2 else mask
        if context:
            rows, columns = (
                ((np.arange(new) + 0.5) * old / new).astype(int)
                for old, new in zip(mask.shape, context[::-1], strict=True)
            )
            return mask[rows[:, None], columns]
        return mask

    def answer(self, prediction: Any, *values: Any) -> Any:
        return prediction

    def details(self, outputs: list[Array]) -> dict[str, Any]:
        return {}

    @property
    def metric(self) -> str:
        return "mean_iou"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        self.outputs = [position := class_output(outputs)]
        scores, first = outputs[position][1], next(iter(labels or []), None)
        shape = list(scores.shape[1:])
        if len(shape) < 2 and first is None:
            raise misfit(outputs[position], "is not a mask")
        if scores.dtype.kind != "f":
            return
        mask = [] if first is None else list(first.shape)
        fitting = [at for at in range(len(shape)) if shape[:at] + shape[at + 1 :] == mask]
        has_axis = bool(fitting) or (len(shape) > 2 and shape != mask)
        self.read_classes_from(outputs[position], (fitting or [0])[0] if has_axis else None)

    def compare(self, prediction: Any, label: Any) -> Any:
        """Count for each class the pixels that are right, predicted and labelled."""
        if prediction.squeeze().shape != label.squeeze().shape:
            shapes = list(label.shape), list(prediction.shape)
            raise ValueError("its mask has the shape {}, and the model's {}".format(*shapes))
        predicted, label = prediction.ravel().astype(np.int64), label.ravel().astype(np.int64)
        counted = (label >= 0) & (predicted >= 0) & ((label != VOID) | ((self.count or 0) > VOID))
        predicted, label = predicted[counted], label[counted]
        size = 1 + max(predicted.max(initial=0), label.max(initial=0))
        return np.stack(
            [np.bincount(c, minlength=size) for c in (label[predicted == label], predicted, label)]
        )

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        size = max(counts.shape[1] for counts in compared)
        counts = np.stack([np.pad(c, [(0, 0), (0, size - c.shape[1])]) for c in compared])
        by_sample = jackknife(_mean_iou, counts.reshape(len(counts), -1), weights)
        right, predicted, labelled = np.tensordot(weights, counts, 1)
        scores = {
            "mean_iou": float(np.average(by_sample, weights=weights)),
            "accuracy": float(share(right.sum(), labelled.sum())),
        }
        by_chance = np.concatenate(
            [share(predicted * labelled, labelled.sum()), predicted, labelled]
        )
        return Measures(scores, by_sample, pooled=True, chance=float(_mean_iou(by_chance[None])[0]))

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(np.mean(prediction == expected))

    def length(self, expected: Any) -> float:
        return int(expected.size)

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        right, _, labelled = self.compare(prediction, label)
        return {
            int(number): (right[number], labelled[number]) for number in np.flatnonzero(labelled)
        }

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return False


def _mean_iou(sums: Array) -> Array:
    """Average over the classes that are predicted or labelled anywhere."""
    right, predicted, labelled = np.split(sums, 3, axis=1)
    union = predicted + labelled - right
    return share(share(right, union).sum(axis=1), (union > 1e-9).sum(axis=1))


def _resized_classes(scores: Array, size: list[int]) -> Array:
    """Resize each class's scores to the picture, one at a time to bound the memory."""
    from PIL import Image

    best = np.full(size[::-1], -np.inf, np.float32)
    mask = np.zeros(best.shape, np.min_scalar_type(-len(scores)))
    for number, plane in enumerate(scores):
        picture = Image.fromarray(np.ascontiguousarray(plane, np.float32))
        resized = np.asarray(picture.resize((size[0], size[1]), Image.Resampling.BILINEAR))
        mask[resized > best] = number
        best = np.maximum(best, resized)
    return mask
