"""Object detection: boxes with classes, scored by COCO's mean average precision."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.tasks.task import (
    Array,
    Measures,
    Outputs,
    Recalls,
    Row,
    Task,
    misfit,
    named_output,
    pseudo_values,
    share,
    sigmoid,
    softmax,
)

_OVERLAPS = np.linspace(0.5, 0.95, 10)  # the thresholds of intersection over union
_RECALL_STEPS = np.linspace(0, 1, 101)
_MOST_BOXES, _MOST_SCORED = 300, 100  # of a picture; and of one of its classes
_LEAST_SCORE, _SUPPRESSING_OVERLAP = 0.001, 0.7  # YOLO's usual values in validation


@dataclass
class Detection(Task):
    """A prediction has a row for each box: x1, y1, x2, y2, score and class.

    A label's rows are class, x1, y1, x2, y2 and whether it is a crowd. In both, coordinates are
    shares of the picture's width and height.
    """

    name = "detection"
    label_kind = "boxes"

    layout: str = "detr"  # or "torchvision", "yolo", "yolo5", or "listed" for YOLO with its own NMS
    has_background: bool = True  # DETR's last class, under a softmax; its successors use sigmoids
    letterboxed: bool = False  # the picture keeps its proportions, and is centred in the input
    confidence: float = 0.5  # the least score of a box in an answer
    count: int | None = None  # of classes

    def encode(self, preprocess: Callable[..., Any], *values: Any) -> list[Row]:
        """The context is where the picture lies in the input: left, top, width and height."""
        inputs = preprocess(*values)
        pixels = next(iter(inputs.values())) if hasattr(inputs, "values") else inputs
        height, width = np.shape(pixels)[-2:]
        if not self.letterboxed:
            return [Row(inputs, [0, 0, width, height])]
        scale = min(width / values[0].width, height / values[0].height)
        inner = [side * scale for side in values[0].size]
        return [
            Row(inputs, [(width - round(inner[0])) // 2, (height - round(inner[1])) // 2, *inner])
        ]

    def rows_of(self, outputs: list[Array], size: int) -> list[list[Array]]:
        if self.layout == "torchvision":  # each picture has outputs of its own
            step = len(outputs) // size
            return [outputs[row * step : (row + 1) * step] for row in range(size)]
        return super().rows_of(outputs, size)

    def decode(self, outputs: list[Array], context: Any) -> Any:
        if self.layout == "detr":
            return self._from_queries(*outputs)
        if self.layout == "torchvision":
            boxes, *others = outputs[:3]
            scores, classes = sorted(others, key=lambda output: output.dtype.kind != "f")
            found = np.column_stack([boxes, scores, classes])
        else:
            found = outputs[0][:, :6] if self.layout == "listed" else self._from_anchors(outputs[0])
        found = found[found[:, 4] > _LEAST_SCORE].astype(np.float64)
        found[:, :4] = ((found[:, :4] - context[:2] * 2) / (context[2:] * 2)).clip(0, 1)
        return found

    def _from_queries(self, logits: Array, boxes: Array) -> Array:
        if self.has_background:
            scores = softmax(logits)[:, :-1]
            queries, classes = np.arange(len(scores)), scores.argmax(axis=1)
        else:
            scores = sigmoid(logits)
            best = np.argsort(-scores, axis=None, kind="stable")[: min(len(scores), _MOST_BOXES)]
            queries, classes = np.unravel_index(best, scores.shape)
        return np.column_stack([_corners(boxes[queries]), scores[queries, classes], classes])

    def _from_anchors(self, output: Array) -> Array:
        """Keep each anchor's best class, and suppress boxes that overlap a better one of it."""
        anchors = (
            output.astype(np.float64) if self.layout == "yolo5" else output.T.astype(np.float64)
        )
        scores = anchors[:, 5:] * anchors[:, 4:5] if self.layout == "yolo5" else anchors[:, 4:]
        left = np.column_stack(
            [_corners(anchors[:, :4]), scores.max(axis=1), scores.argmax(axis=1)]
        )
        left = left[left[:, 4] > _LEAST_SCORE]
        left, kept = left[np.argsort(-left[:, 4], kind="stable")], list[Array]()
        while len(left) and len(kept) < _MOST_BOXES:
            best, left = left[0], left[1:]
            kept.append(best)
            overlapping = _overlaps(left[:, :4], best[None, :4])[:, 0] > _SUPPRESSING_OVERLAP
            left = left[~(overlapping & (left[:, 5] == best[5]))]
        return np.reshape(kept, (-1, 6))

    def answer(self, prediction: Any, *values: Any) -> Any:
        size = values[0].size if isinstance(getattr(values[0], "size", None), tuple) else (1, 1)
        confident = prediction[prediction[:, 4] >= self.confidence]
        return [
            {
                "label": self.class_name(int(box[5])) if self.classes else int(box[5]),
                "score": float(box[4]),
                "box": (box[:4] * (size * 2)).round(2).tolist(),
            }
            for box in confident[np.argsort(-confident[:, 4], kind="stable")]
        ]

    @property
    def metric(self) -> str:
        return "map"

    def fit(self, outputs: Outputs, labels: Iterable[Any] | None) -> None:
        logits, boxes = named_output(outputs, "logits"), named_output(outputs, "boxes")
        shape = outputs[0][1].shape[1:]
        if logits is not None and boxes is not None:
            self.layout, self.outputs = "detr", [logits, boxes]
            width = outputs[logits][1].shape[-1]
            if known := self.count or len(self.classes):
                self.has_background = width > known
            self.count = width - self.has_background
        elif len(outputs) >= 3 and shape == (4,):
            self.layout, self.outputs = "torchvision", None
        elif len(shape) == 2 and min(shape) > 4:
            # An axis of 6 is YOLOv5's for one class, unless the model has sorted its own boxes.
            is_sorted = bool((np.diff(outputs[0][1][0][:, 4]) <= 0).all())
            by_anchor = shape[0] == 4 + len(self.classes) if self.classes else shape[0] < shape[1]
            self.layout = (
                "yolo" if by_anchor else "listed" if shape[1] == 6 and is_sorted else "yolo5"
            )
            self.count = {"yolo": shape[0] - 4, "yolo5": shape[1] - 5}.get(self.layout)
            self.confidence = 0.25
        else:
            raise misfit(outputs[0], "is not laid out as DETR's, torchvision's or YOLO's")

    def class_count(self) -> int | None:
        return self.count

    def compare(self, prediction: Any, label: Any) -> Any:
        """Match boxes once. Give by class its scores, their outcomes, and its number of objects."""
        objects, by_class = np.reshape(label, (-1, 6)), {}
        for number in {*prediction[:, 5].tolist(), *objects[:, 0].tolist()}:
            boxes, wanted = prediction[prediction[:, 5] == number], objects[objects[:, 0] == number]
            boxes = boxes[np.argsort(-boxes[:, 4], kind="stable")[:_MOST_SCORED]]
            outcomes = _match(boxes[:, :4], wanted[:, 1:5], wanted[:, 5] > 0)
            by_class[int(number)] = boxes[:, 4], outcomes, int(np.sum(wanted[:, 5] == 0))
        return by_class

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        # Row 0 is for all pictures, and row i + 1 for all but picture i.
        sums, classes = np.zeros((len(compared) + 1, len(_OVERLAPS))), np.zeros(len(compared) + 1)
        for number in {number for by_class in compared for number in by_class}:
            pictures = np.array([at for at, by_class in enumerate(compared) if number in by_class])
            precisions, has_objects = _average_precisions(
                [compared[at][number] for at in pictures], weights[pictures]
            )
            rows = np.zeros(len(sums), int)
            rows[pictures + 1] = np.arange(len(pictures)) + 1
            sums, classes = sums + precisions[rows], classes + has_objects[rows]
        means = share(sums, classes[:, None])
        scores = {"map": float(means[0].mean()), "map50": float(means[0, 0])}
        by_sample = pseudo_values(scores["map"], means[1:].mean(axis=1), weights)
        return Measures(scores, by_sample, pooled=True, chance=0)

    def agreement(self, prediction: Any, expected: Any) -> float:
        """Return the F1 of the confident boxes against the reference's."""
        label = self.as_label(expected)
        found = sum(count for count, _ in self.recalls(prediction, label).values())
        return float(share(2 * found, len(label) + np.sum(prediction[:, 4] >= self.confidence), 1))

    def recalls(self, prediction: Any, label: Any) -> Recalls:
        matched = self.compare(prediction[prediction[:, 4] >= self.confidence], label)
        return {
            number: (int(np.sum(outcomes[:, 0] == 1)), objects)
            for number, (_, outcomes, objects) in matched.items()
            if objects
        }

    def as_label(self, expected: Any) -> Any:
        boxes = expected[expected[:, 4] >= self.confidence]
        return np.column_stack([boxes[:, 5], boxes[:, :4], np.zeros(len(boxes))])


def _corners(boxes: Array) -> Array:
    """Convert rows of centre, width and height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _overlaps(boxes: Array, others: Array, crowds: Array = False) -> Array:
    """Return each pair's intersection over its union; for a crowd, over the first box alone."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(
        boxes[:, None, :2], others[:, :2]
    )
    common = sides.clip(0).prod(axis=2)
    area, other_area = ((b[:, 2:] - b[:, :2]).prod(axis=1) for b in (boxes, others))
    return share(common, np.where(crowds, area[:, None], area[:, None] + other_area - common))


def _match(boxes: Array, objects: Array, crowds: Array) -> Array:
    """Give for each box and threshold 1 if it finds an object, 0 if not, or -1 if in a crowd."""
    outcomes = np.zeros((len(boxes), len(_OVERLAPS)), np.int8)
    overlaps, taken = (
        _overlaps(boxes, objects, crowds),
        np.zeros((len(_OVERLAPS), len(objects)), bool),
    )
    for box in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _OVERLAPS[0]):
        near = overlaps[box] >= _OVERLAPS[:, None]
        free = near & ~taken & ~crowds
        found = free.any(axis=1)
        taken[found, np.where(free, overlaps[box], -1).argmax(axis=1)[found]] = True
        outcomes[box] = np.where(found, 1, -1 * (near & crowds).any(axis=1))
    return outcomes


def _average_precisions(matches: list[Any], weights: Array) -> tuple[Array, Array]:
    """Compute one class's AP by threshold: of all its pictures, and then without each of them."""
    scores, outcomes, counts = zip(*matches, strict=True)
    order = np.argsort(-np.concatenate(scores), kind="stable")
    owners = np.repeat(np.arange(len(matches)), [len(own) for own in scores])[order]
    objects = weights @ counts - np.append(0, weights * counts)
    precisions = np.zeros((len(matches) + 1, len(_OVERLAPS)))
    for threshold, outcome in enumerate(np.concatenate(outcomes)[order].T):
        if not (hits := np.flatnonzero(outcome == 1)).size:
            continue

        def up_to_each_hit(counted: Array, hits: Array = hits) -> Array:
            table = np.zeros((len(matches) + 1, len(hits) + 1))
            at = np.flatnonzero(counted)
            np.add.at(table, (owners[at] + 1, np.searchsorted(hits, at)), weights[owners[at]])
            table = table.cumsum(axis=1)[:, :-1]
            return table.sum(axis=0) - table

        right = up_to_each_hit(outcome == 1)
        precision = share(right, up_to_each_hit(outcome >= 0))
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        steps = np.searchsorted(_RECALL_STEPS, share(right, objects[:, None]), side="right")
        precisions[:, threshold] = (envelope * np.diff(steps, prepend=0)).sum(axis=1) / len(
            _RECALL_STEPS
        )
    return precisions, objects > 1e-9
