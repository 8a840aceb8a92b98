"""Read all samples of a model's `data`, settle its task, and choose the samples that are used."""

import heapq
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.build.requests import ReadData
from harness.data import folders
from harness.data.labels import NO_LABEL, LabelColumn, plain
from harness.data.layouts import samples_of
from harness.data.samples import Kind, Sample, Samples, Wanted, by_query
from harness.data.sampling import Choice, choose, hashes_with_labels
from harness.matrix import limits
from harness.protocol.failures import InvalidError
from harness.sources import model_tasks, preprocessors

MOST_CALIBRATED = 128
# By the name of a model's first input, or of its task.
_TAKES: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
    "speech_recognition": "audio",
    "detection": "image",
    "segmentation": "image",
}


@dataclass
class _Reading:
    """What one pass over the samples has seen."""

    labels: LabelColumn = field(default_factory=LabelColumn)
    inputs: "array[int]" = field(default_factory=lambda: array("Q"))  # a hash of each sample's
    label_hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    queries: "array[int]" = field(default_factory=lambda: array("q"))  # a hash of each pair's first
    kept: dict[int, Sample] = field(default_factory=dict)  # by row: those that are likely chosen

    @property
    def queries_repeat(self) -> bool:
        return len(self.queries) >= 2 * len(np.unique(self.queries)) > 0


class Selection:
    """Reads all samples, settles the task, and chooses those that are used."""

    def __init__(self, request: ReadData, scratch: Path) -> None:
        model, description = request.model, request.description
        assert model.data
        self._request, self._spec, self._scratch = request, model.data, scratch
        self.most_held = self._spec.held_back or MOST_CALIBRATED
        self.files = preprocessors.files_of(model, description) if request.scored else None
        task = model_tasks.declared(model, description, self.files) if request.scored else None
        classes = preprocessors.classes_of(description, self.files)
        config = self.files.json("config.json") if self.files else {}
        self.class_count = len(classes or config.get("id2label") or []) or config.get("num_labels")
        if not self.class_count and task and task.origin == "from its architecture":
            self.class_count = 2  # which transformers leaves unsaid
        inputs = [declared.name for declared in description.inputs]
        self._wanted = Wanted(
            inputs,
            "image"
            if model.torchvision or model.timm
            else _TAKES.get(inputs[0]) or _TAKES.get(task.name if task else ""),
            task.name if task else None,
            [names[0] for names in classes],
            self.class_count,
        )
        self._skips_unlabelled = self._groups = False
        reading = self._read()
        labels = LabelColumn() if self._spec.metric else reading.labels
        self.task = model_tasks.with_data(
            task, self.samples.task, labels, reading.queries_repeat, self.class_count
        )
        name = (
            self.task.name if self.task and not (self._spec.metric or request.as_in_0_2) else None
        )
        self._skips_unlabelled = name == "classification" and labels.marks_unlabelled_rows(
            classes, self.class_count
        )
        rated = (
            self.samples.labelled
            and not self.samples.corpus
            and (labels.holds_fractions or not reading.queries_repeat)
        )
        self.searches = name == "embedding" and bool(reading.queries) and not rated
        self._groups = self.searches or name == "reranking"
        self.has_pairs = bool(reading.queries)
        self._drops_labels = self._skips_unlabelled and labels.values == {NO_LABEL}
        if self._skips_unlabelled or self._groups:
            reading = self._read()
        self.labels, self.total = reading.labels, len(reading.inputs)
        self.choice, self.chosen = self._choose(reading)

    def _open(self) -> Samples:
        if not self._request.scored:
            return folders.unlabelled_pictures(self._spec.file)
        samples = samples_of(self._spec, self._wanted, Path(tempfile.mkdtemp(dir=self._scratch)))
        if self._skips_unlabelled and self._drops_labels:
            return replace(
                samples, labelled=False, stream=(replace(s, label=None) for s in samples.stream)
            )

        def labelled() -> Iterator[Sample]:
            for sample in samples.stream:
                if plain(sample.label) == NO_LABEL:
                    samples.passed_over["rows with the label -1"] += 1
                else:
                    yield sample

        if self._skips_unlabelled:
            return replace(samples, stream=labelled())
        return by_query(samples) if self._groups else samples

    def _read(self) -> _Reading:
        self.samples, reading = self._open(), _Reading()

        def seen() -> Iterator[tuple[tuple[str, str], int, Sample]]:
            for row, sample in enumerate(self.samples.stream):
                if row >= limits.DATA_ROWS:
                    raise InvalidError(f"the limit is {limits.DATA_ROWS:,} samples", "data")
                order = content_order(sample)
                reading.labels.add(sample)
                reading.inputs.append(int(order[0][:16], 16))
                reading.label_hashes.append(int(label_digest(sample.label)[:16], 16))
                if self.samples.kind == "text" and len(texts := sample.values()) == 2:
                    reading.queries.append(hash(texts[0]))
                yield order, row, sample

        # Unless rows repeat, these are the chosen ones, which spares reading the data again.
        most = self._spec.samples + self.most_held
        reading.kept = {row: sample for _, row, sample in heapq.nsmallest(most, seen())}
        return reading

    def _choose(self, reading: _Reading) -> tuple[Choice, list[Sample]]:
        kept = reading.kept
        if self._request.as_in_0_2:
            return Choice([*kept], [1] * len(kept), [0] * (len(kept) + 1)), [*kept.values()]
        hashes = hashes_with_labels(np.array(reading.inputs), np.array(reading.label_hashes))
        choice = choose(hashes, self._spec.samples + self.most_held)
        if missing := set(choice.rows) - kept.keys():
            kept |= {row: s for row, s in enumerate(self._open().stream) if row in missing}
        return choice, [kept[row] for row in choice.rows]


def content_order(sample: Sample) -> tuple[str, str]:
    """Order samples by content, so that the choice is as good as random."""
    return digests.of_values(sample.key), str(sample.label)[:100]


def label_digest(label: Any) -> str:
    if isinstance(label, Path):
        return digests.file_digest(label)
    is_array = isinstance(label, np.ndarray | np.generic)
    return digests.of_bytes(label.tobytes() if is_array else ascii(label).encode())
