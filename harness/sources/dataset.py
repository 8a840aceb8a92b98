"""Preprocess the samples that are chosen from a model's `data`, and store them by purpose."""

import heapq
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.build.requests import Dataset, Preprocessing, ReadData
from harness.data import preprocessing
from harness.data import values as data
from harness.data.labels import NO_LABEL, Labels
from harness.data.parts import FittedRow, PartWriter, Sizes, timed_shapes
from harness.data.requests import RequestWriter
from harness.data.samples import Sample, medium
from harness.errors import suggest
from harness.matrix.axes import BATCH, find_batch
from harness.matrix.models import InputSpec
from harness.protocol.failures import CellError, InvalidError, in_words
from harness.quality import user_metric
from harness.sources import model_tasks, preprocessors
from harness.sources.selection import MOST_CALIBRATED, Selection, content_order, label_digest
from harness.system.reads import Reads, imported_beside, in_view
from harness.tasks.catalog import TaskSpec
from harness.tasks.task import Row, Task
from harness.tensors import Split

_FEWEST_TO_SPLIT, _SHARE_HELD_BACK = 40, 5  # one in five
_PASSAGES_FOR_A_SAMPLE = 5  # a corpus is cut to so many times `samples`
_OWN_SOURCES = ("torchvision", "timm", "huggingface")


def read(request: ReadData, out: Path) -> Dataset:
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch:
        return _Preparer(request, Selection(request, Path(scratch)), out).dataset()


class _Preparer:
    """Preprocesses the chosen samples, and stores them by their purpose."""

    def __init__(self, request: ReadData, selection: Selection, out: Path) -> None:
        model, description, samples = request.model, request.description, selection.samples
        assert model.data
        self._request, self._selection, self._out, self._spec = request, selection, out, model.data
        self._dtypes = {declared.name: declared.dtype for declared in description.inputs}
        self._axes, self._notes, task = _axes(request), list[str](), selection.task
        (folder := out / "preprocessor").mkdir()
        sides = [size for size in next(iter(self._axes.values()))[1:] if isinstance(size, int)]
        if samples.kind == "image":
            sides = sides[-2:] if len(sides) > 1 else []
        is_current = request.scored and not request.as_in_0_2
        name = (task.name if task else "unknown") if is_current else None
        plan = preprocessors.find(model, description, samples.kind, sides, folder, name)
        self._task_spec = task and _with_settings(task, request, selection, plan, folder)
        # A user's own metric gets the outputs and labels of plain rows.
        by_task = is_current and not self._spec.metric
        self._task = self._task_spec.build() if self._task_spec and by_task else Task()
        self._labels = (
            self._label_reader(plan)
            if is_current or not task or task.name == "classification"
            else None
        )
        self._plan = plan.replace(classes=self._labels.classes) if self._labels else plan
        self._labelled = bool(
            self._labels or selection.searches or (self._spec.metric and samples.labelled)
        )
        self._passages: dict[str, int] = {}  # of the corpus, each with its number
        self._load_preprocessor(folder)

    def _label_reader(self, plan: Preprocessing) -> Labels | None:
        """Return None where there are no labels that the task can use."""
        selection = self._selection
        kind = selection.task.kind.label_kind if selection.task else "class"
        unused = self._spec.metric or (kind == "similarity" and not selection.has_pairs)
        if unused or not (kind and selection.samples.labelled):
            return None
        processor = (
            selection.files.json("preprocessor_config.json")
            if selection.files and kind == "mask"
            else {}
        )
        return Labels(
            kind,
            selection.labels,
            plan.classes,
            selection.samples,
            prefers_names=bool(_class_values(self._request)),
            masks_count_from_1=bool(
                processor.get("do_reduce_labels") or processor.get("reduce_labels")
            ),
        )

    def _load_preprocessor(self, folder: Path) -> None:
        # The user's function stays where it is, beside whatever it imports.
        home = given[0].parent if isinstance(given := self._spec.preprocessor, tuple) else folder
        self._reads, sys.dont_write_bytecode = Reads(), isinstance(given, tuple)
        self._watching = self._reads.watching if isinstance(given, tuple) else nullcontext
        plan = self._plan
        try:
            with self._watching():
                self._preprocess = preprocessing.preprocessor(
                    medium(plan.takes), plan.kind, plan.settings, home
                )
        except Exception as error:
            problem = f"cannot load the preprocessor: {in_words(error)}"
            raise InvalidError(problem, "data", "preprocessor") from error

    def dataset(self) -> Dataset:
        request, spec = self._request, self._spec
        choice, chosen = self._selection.choice, self._selection.chosen
        metric_files = _files_of_metric(*spec.metric) if spec.metric else []
        most = min(len(chosen), spec.samples)
        splits = request.scored and bool(spec.held_back or request.calibrate)
        held = min(self._selection.most_held, len(chosen) // _SHARE_HELD_BACK)
        held = held if splits and len(chosen) >= _FEWEST_TO_SPLIT else 0
        first_held = min(most, len(chosen) - held)
        spare = 0 if request.model.workload.uses_decoder else len(chosen) - first_held
        first_guiding = first_held + min(MOST_CALIBRATED, spare // 2 if spec.guide else spare)
        scored_count = first_held if spec.held_back else most

        scored, calibrating, guiding = (
            PartWriter(self._out, stem, self._dtypes)
            for stem in ("scored", "calibration", "guiding")
        )
        shapes, frequencies = defaultdict[Sizes, float](float), choice.frequencies(most)
        if self._selection.searches:
            self._store_corpus([scored, guiding] if spec.guide else [scored])
        used: dict[str, PartWriter] = {}  # by the digest of a sample's inputs
        read: list[tuple[Sample, int]] = []
        requests = RequestWriter(self._out)
        for rank, sample in enumerate(chosen if splits else chosen[:most]):
            if not (rows := self._rows(sample)):
                continue
            content = digests.of_bytes(*(a.tobytes() for row in rows for a in row.inputs.values()))
            if rank < most:  # whatever is held back, the identity and the shapes stay
                for row in rows:
                    shapes[row.sizes] += frequencies[rank]
                read.append((sample, choice.counts[rank]))
                self._add_request(requests, sample, rows)
            if rank < scored_count:
                self._store(scored, rank, sample, rows, content)
            # A copy of a sample that serves one purpose serves no other.
            purpose = (
                scored if rank < first_held else calibrating if rank < first_guiding else guiding
            )
            if used.setdefault(content, purpose) is not purpose:
                continue
            if purpose is calibrating:
                calibrating.add_row(rows[0])
            elif purpose is guiding and spec.guide:
                self._store(guiding, rank, sample, rows, content)
        if not shapes:
            raise InvalidError(f"{spec.file.name} holds no samples that can be read", "data")

        every = scored.split(choice, scored_count, self._labelled)
        uncalibrated = scored.split(choice, first_held, self._labelled)
        if request.scored:
            self._add_notes(every, uncalibrated, calibrates=bool(calibrating.parts))
        preprocessor_files = self._files_of_preprocessor()
        return Dataset(
            identity=self._identity(read, metric_files + preprocessor_files),
            origin=f"from {spec.file.name}",
            preprocessing=self._plan,
            task=self._task_spec,
            summary=self._selection.samples.summary,
            as_in_0_2=request.as_in_0_2,
            shapes=self._axes,
            groups=[(dict(sizes), weight) for sizes, weight in timed_shapes(shapes).items()],
            scored=every,
            scored_if_calibrated=uncalibrated,
            guiding=guiding.split(choice, len(chosen), self._labelled),
            calibration=calibrating.parts if request.scored else every.parts,
            requests=requests.written(),
            metric_files=metric_files,
            preprocessor_files=preprocessor_files,
            classes_by_order=bool(self._labels and self._labels.by_order),
            highest_label=self._selection.labels.highest if self._labels else None,
            has_black_and_white_masks=self._selection.labels.holds_black_and_white_masks,
            has_negative_label=NO_LABEL in self._selection.labels.values,
            notes=self._notes,
        )

    def _add_request(self, requests: RequestWriter, sample: Sample, rows: list[FittedRow]) -> None:
        if requests.is_full:
            return
        count, takes = 1 if self._selection.searches else None, self._plan.takes
        if requests.needs_example and self._task_spec:  # as a deployment encodes it, with no option
            task, decoded = self._task_spec.build(), sample.decoded(takes)[:count]
            with suppress(ValueError):  # the task does not suit data with a metric of their own
                rows = [self._fitted(row) for row in task.encode(self._preprocess, *decoded)]
        values = sample.values()[:count]
        requests.add(medium(takes).as_request(*values), len(values), rows)

    def _store_corpus(self, writers: list[PartWriter]) -> None:
        """Store the passages of the chosen queries, and as many others as the limit allows."""
        corpus = self._selection.samples.corpus
        assert corpus
        judged = {passage for sample in self._selection.chosen for passage in sample.values()[1]}
        others = {digests.of_values(passage) for passage in corpus() if passage not in judged}
        room = max(0, _PASSAGES_FOR_A_SAMPLE * self._spec.samples - len(judged))
        taken = set(heapq.nsmallest(room, others))
        passages = judged | {passage for passage in corpus() if digests.of_values(passage) in taken}
        self._passages = {passage: number for number, passage in enumerate(sorted(passages))}
        prompts = self._task_spec.settings.get("prompts", {}) if self._task_spec else {}
        prompt = next((name for name in ("document", "passage", "corpus") if name in prompts), None)
        for passage in self._passages:
            [row] = self._encoded("a passage", passage, prompt=prompt)
            for writer in writers:
                writer.corpus.append(writer.add_row(row))
        if left_out := len(others) - len(taken):
            self._notes.append(
                f"queries search {len(passages):,} of {len(passages) + left_out:,} passages, which "
                "raises the scores; `samples` in `data` sets that"
            )

    def _identity(self, read: list[tuple[Sample, int]], files: list[Path]) -> str:
        """It equals that of release 0.2 wherever that scored the same rows with the same code."""
        whole, contents = self._selection.total <= self._spec.samples, list[str]()
        for sample, count in sorted(read, key=lambda pair: content_order(pair[0])):
            contents += [_content(sample)] * (count if whole else 1)
            contents += [] if whole or count == 1 else [str(count)]
        metric, given, plan = self._spec.metric, self._spec.preprocessor, self._plan
        # A library writes its own version into its files, so only the user's own file counts.
        own = digests.file_digest(given[0]) if isinstance(given, tuple) else None
        code: list[object] = [
            (plan.kind, plan.settings, own or (given if isinstance(given, str) else None))
        ]
        code += [metric and (digests.file_digest(metric[0]), metric[1])]
        code += [digests.of_files(files)] if files and not self._request.as_in_0_2 else []
        code += filter(None, [self._request.model.task, [*self._passages]])
        return digests.of_values(contents, *code)

    def _files_of_preprocessor(self) -> list[Path]:
        """List the files that it reads, and copy those of its own folder for a deployment."""
        if not isinstance(given := self._spec.preprocessor, tuple):
            return []
        files, home = _files_read(self._reads, given[0]), given[0].parent
        for file in (file for file in files if in_view(file, home)):
            copy = self._out / "preprocessor" / file.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return files

    def _rows(self, sample: Sample) -> list[FittedRow]:
        try:
            values = sample.decoded(self._plan.takes)
        except InvalidError:
            if self._request.scored:
                raise
            self._notes.append(f"passed over what cannot be read as an image: {sample.place}")
            return []
        if not self._selection.searches:
            return self._encoded(sample.place, *values)
        if not self._label(sample):
            self._selection.samples.passed_over["queries with no relevant passage"] += 1
            return []
        has_prompt = self._task_spec and "query" in self._task_spec.settings.get("prompts", {})
        return self._encoded(sample.place, values[0], prompt="query" if has_prompt else None)

    def _encoded(self, place: str, *values: Any, **options: Any) -> list[FittedRow]:
        try:
            with self._watching():
                rows = self._task.encode(self._preprocess, *values, **options)
            return [self._fitted(row) for row in rows]
        except Exception as error:
            problem = (
                str(error) if isinstance(error, InvalidError | ValueError) else in_words(error)
            )
            raise InvalidError(f"{place}: {problem}", "data") from error

    def _fitted(self, row: Row) -> FittedRow:
        """Check a row against the model's inputs, and add those that have a `value`."""
        model, sizes = self._request.model, dict[str, int]()
        arrays = preprocessing.by_input(
            row.inputs, {name: len(axes) for name, axes in self._axes.items()}
        )
        for name, values in arrays.items():
            axes = self._axes[name][1:]
            fits = len(axes) == values.ndim and all(
                size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
                for axis, size in zip(axes, values.shape, strict=True)
            )
            if not fits:
                shapes = data.spell(values.shape), data.spell(axes)
                raise InvalidError(
                    "{} has the shape {}, and the model takes {}".format(name, *shapes)
                )
        model.workload.check_sample(self._request.description.plan, arrays)
        inputs = {}
        for name, axes in self._axes.items():
            value, setting = model.inputs.get(name, InputSpec()).value, "file"
            if value is not None:
                shape = [sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in axes[1:]]
                arrays[name], setting = np.broadcast_to(value, shape), "value"
            elif name not in arrays:
                known = suggest(name, row.inputs.keys() if hasattr(row.inputs, "keys") else [])
                raise InvalidError(
                    f"nothing is named as the input {name}, which has no `value`; {known}"
                )
            inputs[name] = data.cast(arrays[name], self._dtypes[name], name, setting)
        return FittedRow(tuple(sizes.items()), inputs, row.context)

    def _label(self, sample: Sample) -> Any:
        label = self._labels.read(sample) if self._labels else sample.label
        if self._selection.searches:
            passages = sample.values()[1]
            gains = dict(zip(passages, label or [1] * len(passages), strict=True))
            return [[self._passages[passage], gain] for passage, gain in gains.items() if gain > 0]
        if self._labels or not self._spec.metric:
            return label if self._labels else None
        if isinstance(label, str) and self._selection.samples.folders is None:
            with suppress(ValueError):  # a CSV has no types
                return int(label) if label.strip().isdecimal() else float(label)
        if hasattr(label, "dtype"):
            return label.astype(str).tolist() if label.dtype.kind in "US" else np.asarray(label)
        return label

    def _store(
        self, parts: PartWriter, rank: int, sample: Sample, rows: list[FittedRow], content: str
    ) -> None:
        label = self._label(sample)
        contexts = digests.of_values([(row.sizes, row.context) for row in rows])
        key = (content, contexts, label_digest(label)) if self._request.scored else rank
        parts.add_sample(
            rank, sample.place, rows, label, content, sample.key + label_digest(label), key
        )

    def _add_notes(self, every: Split, uncalibrated: Split, calibrates: bool) -> None:
        selection, spec = self._selection, self._spec
        others = "others are held back" if spec.held_back else "others calibrate int8"
        passed_over = [
            f"{count:,} {what}" for what, count in selection.samples.passed_over.items() if count
        ]
        for split in (every, uncalibrated):
            split.usage = f"{split.rows:,} of {selection.total:,} samples are scored"
            if split.rows >= spec.samples < selection.total:
                split.usage += " (`samples` in `data` sets that)"
            elif split.rows < every.rows or (spec.held_back and split.rows < selection.total):
                split.usage += f" ({others})"
            split.usage += f"; passed over: {', '.join(passed_over)}" if passed_over else ""
            if split.distinct < 0.9 * split.rows:
                differ = f"only {split.distinct:,} of the scored samples differ"
                split.notes.append(f"{differ}, and intervals count those")
        if not calibrates:
            uncalibrated.notes.append(
                f"{len(selection.chosen)} distinct samples are too few to split, so all are scored "
                f"and none calibrates int8; give at least {_FEWEST_TO_SPLIT}"
                if len(selection.chosen) < _FEWEST_TO_SPLIT
                else "every other sample repeats one that is scored, so none calibrates int8"
            )
        numbers = [int(name) for name in selection.samples.folders or [] if name.isdecimal()]
        takes_labels = not selection.task or selection.task.kind.label_kind
        notes = {
            "no `label` was found, so cells are scored against the reference": takes_labels
            and not (selection.samples.labelled or self._labelled or spec.metric),
            "an embedding of single texts has no use for their labels": takes_labels
            and selection.samples.labelled
            and not (self._labelled or self._request.as_in_0_2),
            "the model names no classes, so the data's count in their order": self._labels
            and self._labels.by_order,
            "a folder's number is its class, though ImageFolder would put 10 before 2": numbers
            != sorted(numbers),
        }
        self._notes += [note for note, applies in notes.items() if applies]
        self._notes += self._labels.notes if self._labels else []


def _with_settings(
    task: TaskSpec, request: ReadData, selection: Selection, plan: Preprocessing, folder: Path
) -> TaskSpec:
    task = model_tasks.with_settings(task, selection.files, request.description.plan, folder)
    of_data: dict[str, dict[str, Any]] = {
        "embedding": {"searches": selection.searches},
        "detection": {"letterboxed": plan.kind == "letterbox", "count": selection.class_count},
        "classification": {"values": _class_values(request)},
    }
    return task.replace(settings=task.settings | of_data.get(task.name, {}))


def _class_values(request: ReadData) -> list[Any] | None:
    """Return the values that a converted scikit-learn model answers for its classes."""
    metadata = request.description.metadata
    return None if "task" in metadata else metadata.get("classes")


def _files_of_metric(file: Path, name: str) -> list[Path]:
    reads = Reads()
    try:
        with reads.watching():
            user_metric.load(file, name)
    except Exception as error:
        problem = str(error) if isinstance(error, CellError) else in_words(error)
        raise InvalidError(f"cannot load the metric: {problem}", "data", "metric") from error
    return _files_read(reads, file)


def _files_read(reads: Reads, script: Path) -> list[Path]:
    return sorted({*reads.modules(), *reads.data(), *imported_beside(script)} - {script})


def _content(sample: Sample) -> str:
    value, label = sample.values()[0], sample.label
    own = digests.file_digest(value) if isinstance(value, Path) else sample.key
    label = label.tolist() if isinstance(label, np.ndarray | np.generic) else label
    return digests.of_values(own, label_digest(label) if isinstance(label, Path) else str(label))


def _axes(request: ReadData) -> dict[str, list[int | str]]:
    """Return the axes of each input that samples fill, with a name where the data decide a size."""
    model, inputs = request.model, request.description.inputs
    axes = {}
    for declared, shape in zip(inputs, find_batch(model, inputs).shapes, strict=True):
        spec = model.inputs.get(declared.name, InputSpec())
        if (
            spec.value is not None
            and BATCH not in shape
            and (len(shape) < 2 or np.ndim(spec.value) == len(shape))
        ):
            continue  # it is the same for every request
        if not shape or BATCH in shape[1:]:
            problem = f"`data` needs inputs whose first axis is the batch, unlike {declared.name}"
            raise InvalidError(f"{problem}; give it a `value`", "data")
        if (
            model.source in _OWN_SOURCES
            and request.description.recipe
            and not spec.shape
            and len(shape) == 4
        ):
            shape[2:] = ["height", "width"]  # its preprocessor knows better than its configuration
        axes[declared.name] = [
            model.sizes.get(axis, axis)
            if isinstance(axis, str)
            else axis or f"{declared.name}_axis{at}"
            for at, axis in enumerate(shape)
        ]
    return axes
