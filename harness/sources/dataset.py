"""The task ReadData: choose samples from a model's `data`, check them, and preprocess them."""

import heapq
import io
import shutil
import sys
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.build.requests import Dataset, ReadData
from harness.data import preprocessing
from harness.data import values as data
from harness.data.labels import Labels
from harness.data.parts import PartWriter, Sizes, StoredSample, timed_shapes
from harness.data.samples import Sample, Samples, samples_of
from harness.data.sampling import Choice, choose, hashes_with_labels
from harness.errors import suggest
from harness.matrix import limits
from harness.matrix.axes import BATCH, find_batch
from harness.matrix.models import InputSpec
from harness.protocol.failures import CellError, InvalidError, in_words
from harness.protocol.tensors import Array, Inputs
from harness.quality import user_metric
from harness.sources import preprocessors
from harness.system.reads import Reads, imported_beside, in_view
from harness.tensors import Split

_MOST_CALIBRATED = 128
_FEWEST_TO_SPLIT, _SHARE_HELD_BACK = 40, 5  # one in five
_OWN_SOURCES = ("torchvision", "timm", "huggingface")


def read(task: ReadData, out: Path) -> Dataset:
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch:
        return _Reader(task, out, Path(scratch)).dataset()


class _Reader:
    def __init__(self, task: ReadData, out: Path, scratch: Path) -> None:
        assert task.model.data
        self._task, self._out, self._spec = task, out, task.model.data
        self._declared = {declared.name: declared for declared in task.description.inputs}
        self._axes = _axes(task)
        self._workload = task.model.workload
        self._label_kind = self._workload.label_kind(task.description.plan)
        self._scratch, self._samples = scratch, self._open(scratch)
        (folder := out / "preprocessor").mkdir()
        sides = [size for size in next(iter(self._axes.values()))[1:] if isinstance(size, int)]
        if self._samples.kind == "image":
            sides = sides[-2:] if len(sides) > 1 else []
        plan = preprocessors.find(task.model, task.description, self._samples.kind, sides, folder)
        self._labels = Labels(plan.classes, self._samples.folders)
        self._plan = plan.replace(classes=self._labels.classes)
        # The user's function stays where it is, beside whatever it imports.
        home = given[0].parent if isinstance(given := self._spec.preprocessor, tuple) else folder
        self._reads, sys.dont_write_bytecode = Reads(), isinstance(given, tuple)
        self._watching = self._reads.watching if isinstance(given, tuple) else nullcontext
        try:
            with self._watching():
                self._preprocess = preprocessing.preprocessor(
                    plan.kind, plan.takes, plan.settings, home
                )
        except Exception as error:
            problem = f"cannot load the preprocessor: {in_words(error)}"
            raise InvalidError(problem, "data", "preprocessor") from error
        as_classes = self._label_kind == "class" and not self._spec.metric
        self._numbered = self._samples.labelled and as_classes
        self._total, self._notes = 0, list[str]()
        self._most_held = self._spec.held_back or _MOST_CALIBRATED

    def _open(self, scratch: Path) -> Samples:
        speech = self._label_kind == "transcript"
        return samples_of(self._spec, [*self._declared], scratch, self._task.scored, speech)

    def dataset(self) -> Dataset:
        task, spec = self._task, self._spec
        metric_files = _files_of_metric(*spec.metric) if spec.metric else []
        choice, chosen = self._choose()
        most = min(len(chosen), spec.samples)
        splits = task.scored and bool(spec.held_back or task.calibrate)
        held = min(self._most_held, len(chosen) // _SHARE_HELD_BACK)
        held = held if splits and len(chosen) >= _FEWEST_TO_SPLIT else 0
        first_held = min(most, len(chosen) - held)
        spare = 0 if self._workload.uses_decoder else len(chosen) - first_held
        first_guiding = first_held + min(_MOST_CALIBRATED, spare // 2 if spec.guide else spare)
        scored_count = first_held if spec.held_back else most

        dtypes = {name: declared.dtype for name, declared in self._declared.items()}
        scored, calibrating, guiding = (
            PartWriter(self._out, stem, dtypes) for stem in ("scored", "calibration", "guiding")
        )
        shapes, frequencies = defaultdict[Sizes, float](float), choice.frequencies(most)
        used: dict[str, PartWriter] = {}  # by the digest of a sample's inputs
        read: list[tuple[Sample, int]] = []
        for rank, sample in enumerate(chosen if splits else chosen[:most]):
            if (made := self._inputs(sample)) is None:
                continue
            sizes, inputs = made
            content = digests.of_bytes(*(values.tobytes() for values in inputs.values()))
            if rank < most:  # whatever is held back, the identity and the shapes stay
                shapes[sizes] += frequencies[rank]
                read.append((sample, choice.counts[rank]))
            if rank < scored_count:
                self._store(scored, rank, sample, made, content)
            # A copy of a sample that serves one purpose serves no other.
            purpose = (
                scored if rank < first_held else calibrating if rank < first_guiding else guiding
            )
            if used.setdefault(content, purpose) is not purpose:
                continue
            if purpose is calibrating:
                calibrating.add(sizes, inputs, None, key=rank)
            elif purpose is guiding and spec.guide:
                self._store(guiding, rank, sample, made, content)
        if not shapes:
            raise InvalidError(f"{spec.file.name} holds no samples that can be read", "data")

        every = scored.split(choice, scored_count)
        uncalibrated = scored.split(choice, first_held)
        self._add_notes(every, uncalibrated, len(chosen), bool(calibrating.finish()))
        preprocessor_files = self._files_of_preprocessor()
        return Dataset(
            identity=self._identity(read, metric_files + preprocessor_files),
            origin=f"from {spec.file.name}",
            preprocessing=self._plan,
            shapes=self._axes,
            groups=[(dict(sizes), weight) for sizes, weight in timed_shapes(shapes).items()],
            scored=every,
            scored_if_calibrated=uncalibrated,
            guiding=guiding.split(choice, len(chosen)),
            calibration=calibrating.finish() if task.scored else every.parts,
            metric_files=metric_files,
            preprocessor_files=preprocessor_files,
            classes_by_order=self._labels.by_order,
            highest_label=self._labels.highest,
            notes=self._notes,
        )

    def _choose(self) -> tuple[Choice, list[Sample]]:
        """Every label is checked, also of the samples that are not chosen."""
        most, inputs, labels = self._spec.samples + self._most_held, array("Q"), array("Q")

        def checked() -> Iterator[tuple[tuple[str, str], int, Sample]]:
            for row, sample in enumerate(self._samples.stream):
                if row >= limits.DATA_ROWS:
                    raise InvalidError(f"the limit is {limits.DATA_ROWS:,} samples", "data")
                label = self._labels.number(sample) if self._numbered else sample.label
                order = _order(sample)
                inputs.append(int(order[0][:16], 16))
                labels.append(int(_label_digest(label)[:16], 16))
                yield order, row, sample

        # Unless rows repeat, these are the chosen ones, which spares reading the data twice.
        kept = {row: sample for _, row, sample in heapq.nsmallest(most, checked())}
        self._total = len(inputs)
        if self._task.as_in_0_2:
            return Choice([*kept], [1] * len(kept), [0] * (len(kept) + 1)), [*kept.values()]
        choice = choose(hashes_with_labels(np.array(inputs), np.array(labels)), most)
        if missing := set(choice.rows) - kept.keys():
            again = self._open(Path(tempfile.mkdtemp(dir=self._scratch))).stream
            kept |= {row: sample for row, sample in enumerate(again) if row in missing}
        return choice, [kept[row] for row in choice.rows]

    def _identity(self, read: list[tuple[Sample, int]], files: list[Path]) -> str:
        """It equals that of release 0.2 wherever that scored the same rows with the same code."""
        whole, contents = self._total <= self._spec.samples, list[str]()
        for sample, count in sorted(read, key=lambda pair: _order(pair[0])):
            contents += [_content(sample)] * (count if whole else 1)
            contents += [] if whole or count == 1 else [str(count)]
        metric = self._spec.metric
        code = [self._preprocessor_digest(), metric and (digests.file_digest(metric[0]), metric[1])]
        code += [digests.of_files(files)] if files and not self._task.as_in_0_2 else []
        return digests.of_values(contents, *code)

    def _files_of_preprocessor(self) -> list[Path]:
        """Those in its own folder are copied beside it, for a deployment."""
        if not isinstance(given := self._spec.preprocessor, tuple):
            return []
        files, home = _files_read(self._reads, given[0]), given[0].parent
        for file in (file for file in files if in_view(file, home)):
            copy = self._out / "preprocessor" / file.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return files

    def _inputs(self, sample: Sample) -> tuple[Sizes, dict[str, Array]] | None:
        values, takes = sample.values(), self._plan.takes
        if takes in ("image", "audio"):
            try:
                file = io.BytesIO(values[0]) if isinstance(values[0], bytes) else values[0]
                values = preprocessing.opened(takes, file)
            except Exception as error:  # each format has its own ways to be damaged
                if self._task.scored:
                    name = values[0].name if isinstance(values[0], Path) else "its file"
                    problem = f"{sample.place}: cannot read {name} as {takes}"
                    raise InvalidError(problem, "data") from error
                self._notes.append(f"passed over what cannot be read as an image: {sample.place}")
                return None
        try:
            with self._watching():
                made = self._preprocess(*values)
            ranks = {name: len(axes) for name, axes in self._axes.items()}
            return self._fitted(preprocessing.by_input(made, ranks), made)
        except Exception as error:
            problem = str(error) if isinstance(error, InvalidError) else in_words(error)
            raise InvalidError(f"{sample.place}: {problem}", "data") from error

    def _fitted(self, arrays: dict[str, Array], made: Any) -> tuple[Sizes, dict[str, Array]]:
        sizes: dict[str, int] = {}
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
        self._workload.check_sample(self._task.description.plan, arrays)
        inputs = {}
        for name, declared in self._declared.items():
            value, setting = self._task.model.inputs.get(name, InputSpec()).value, "file"
            if value is not None:
                shape = [sizes.get(a, 1) if isinstance(a, str) else a for a in self._axes[name][1:]]
                arrays[name], setting = np.broadcast_to(value, shape), "value"
            elif name not in arrays:
                known = suggest(name, made.keys() if hasattr(made, "keys") else [])
                raise InvalidError(
                    f"nothing is named as the input {name}, which has no `value`; {known}"
                )
            inputs[name] = data.cast(arrays[name], declared.dtype, name, setting)
        return tuple(sizes.items()), inputs

    def _store(
        self, parts: PartWriter, rank: int, sample: Sample, made: tuple[Sizes, Inputs], content: str
    ) -> None:
        label, (sizes, inputs) = sample.label, made
        if self._numbered:
            label = self._labels.number(sample)
        elif self._label_kind != "class" and not self._spec.metric:
            label = str(label) if self._label_kind and label is not None else None
        elif isinstance(label, str) and self._samples.folders is None:
            with suppress(ValueError):  # a CSV has no types
                label = int(label) if label.strip().isdecimal() else float(label)
        elif hasattr(label, "dtype") and label.dtype.kind in "US":
            label = label.astype(str).tolist()
        key = (sizes, content, _label_digest(label)) if self._task.scored else rank
        try:
            row = parts.add(sizes, inputs, label, key)
        except ValueError as error:
            raise InvalidError(f"{sample.place}: {error}", "data") from error
        identity = sample.key + _label_digest(label)
        parts.samples.append(StoredSample(rank, sizes, row, sample.place, content, identity))

    def _add_notes(self, every: Split, uncalibrated: Split, chosen: int, calibrates: bool) -> None:
        folders = self._samples.folders or []
        if not self._task.scored:
            return
        others = "others are held back" if self._spec.held_back else "others calibrate int8"
        for split in (every, uncalibrated):
            at_limit = split.rows >= self._spec.samples
            why = "`samples` in `data` sets that" if at_limit else others
            if split.rows < self._total:
                split.notes.append(f"{split.rows:,} of {self._total:,} samples are scored; {why}")
            if split.distinct < 0.9 * split.rows:
                differ = f"only {split.distinct:,} of the scored samples differ"
                split.notes.append(f"{differ}, and intervals count those")
        if not calibrates:
            uncalibrated.notes.append(
                f"{chosen} distinct samples are too few to split, so all are scored and none "
                f"calibrates int8; give at least {_FEWEST_TO_SPLIT}"
                if chosen < _FEWEST_TO_SPLIT
                else "every other sample repeats one that is scored, so none calibrates int8"
            )
        numbers = [int(name) for name in folders if name.isdecimal()]
        notes = {
            "no `label` was found, so cells are scored against the reference": not (
                self._samples.labelled or self._spec.metric or not self._label_kind
            ),
            "the model names no classes, so folders count in order of name": self._labels.by_order,
            "a folder's number is its class, though ImageFolder would put 10 before 2": (
                numbers != sorted(numbers)
            ),
        }
        self._notes += [note for note, applies in notes.items() if applies]

    def _preprocessor_digest(self) -> object:
        """A library writes its own version into its files, so only the user's own file counts."""
        given, plan = self._spec.preprocessor, self._plan
        own = digests.file_digest(given[0]) if isinstance(given, tuple) else None
        return plan.kind, plan.settings, own or (given if isinstance(given, str) else None)


def _order(sample: Sample) -> tuple[str, str]:
    """By content, so that the choice is as good as random and the rows' order never matters."""
    return digests.of_values(sample.key), str(sample.label)[:100]


def _label_digest(label: Any) -> str:
    is_array = isinstance(label, np.ndarray | np.generic)
    return digests.of_bytes(label.tobytes() if is_array else ascii(label).encode())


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
    value = sample.values()[0]
    own = digests.file_digest(value) if isinstance(value, Path) else sample.key
    return digests.of_values(own, str(np.asarray(sample.label).tolist()))


def _axes(task: ReadData) -> dict[str, list[int | str]]:
    """Each input's axes, with a name wherever the data decide the size."""
    model, inputs = task.model, task.description.inputs
    found = {}
    for declared, shape in zip(inputs, find_batch(model, inputs).shapes, strict=True):
        if not shape or BATCH in shape[1:]:
            problem = f"`data` needs inputs whose first axis is the batch, unlike {declared.name}"
            raise InvalidError(problem, "data")
        spec = model.inputs.get(declared.name, InputSpec())
        if (
            model.source in _OWN_SOURCES
            and task.description.recipe
            and not spec.shape
            and len(shape) == 4
        ):
            shape[2:] = ["height", "width"]  # its preprocessor knows better than its configuration
        found[declared.name] = [
            model.sizes.get(axis, axis)
            if isinstance(axis, str)
            else axis or f"{declared.name}_axis{at}"
            for at, axis in enumerate(shape)
        ]
    return found
