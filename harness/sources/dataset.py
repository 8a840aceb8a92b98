"""The task ReadData: choose samples from a model's `data`, check them, and preprocess them."""

import heapq
import io
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness import digests
from harness.errors import suggest
from harness.inputs import data, preprocessing
from harness.inputs.labels import Labels
from harness.inputs.parts import PartWriter, Sizes, timed_shapes
from harness.inputs.samples import Sample, samples_of
from harness.matrix import limits
from harness.matrix.batch_axis import BATCH, find_batch
from harness.matrix.models import InputSpec
from harness.protocol.failures import InvalidError, in_words
from harness.protocol.tensors import Array
from harness.sources import preprocessors
from harness.tasks import Dataset, ReadData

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
        self._declared = {each.name: each for each in task.description.inputs}
        self._axes = _axes(task)
        self._generation = task.description.generation
        self._speech = bool(self._generation and self._generation.frames)
        self._samples = samples_of(
            self._spec, [*self._declared], scratch, task.scored, self._speech
        )
        (folder := out / "preprocessor").mkdir()
        sides = [size for size in next(iter(self._axes.values()))[1:] if isinstance(size, int)]
        if self._samples.kind == "image":
            sides = sides[-2:] if len(sides) > 1 else []
        plan = preprocessors.find(task.model, task.description, self._samples.kind, sides, folder)
        self._labels = Labels(plan.classes, self._samples.folders)
        self._plan = plan.model_copy(update={"classes": self._labels.classes})
        # The user's function stays where it is, beside whatever it imports.
        home = given[0].parent if isinstance(given := self._spec.preprocessor, tuple) else folder
        try:
            self._preprocess = preprocessing.preprocessor(
                plan.kind, plan.takes, plan.settings, home
            )
        except Exception as error:
            problem = f"cannot load the preprocessor: {in_words(error)}"
            raise InvalidError(problem, "data", "preprocessor") from error
        # A generation has no classes, and of its labels only a clip's transcript is of use.
        self._numbered = self._samples.labelled and not (self._spec.metric or self._generation)
        self._total, self._notes = 0, list[str]()
        self._splits = (task.calibrate and not self._generation) or bool(self._spec.held_back)
        self._most_held = self._spec.held_back or _MOST_CALIBRATED

    def dataset(self) -> Dataset:
        task, spec = self._task, self._spec
        chosen = heapq.nsmallest(spec.samples + self._most_held, self._checked(), key=_order)
        count = self._scored_of(len(chosen))
        dtypes = {name: each.dtype for name, each in self._declared.items()}
        scored, held, guide = (
            PartWriter(self._out, n, dtypes) for n in ("scored", "held", "guide")
        )
        counts, seen, contents = Counter[Sizes](), set[str](), []
        for number, sample in enumerate(chosen):
            if number >= spec.samples and not self._splits:
                break
            if (made := self._inputs(sample)) is None:
                continue
            sizes, inputs = made
            content = digests.of_bytes(*(array.tobytes() for array in inputs.values()))
            if number < spec.samples:  # whatever is held back, the identity and the shapes stay
                counts[sizes] += 1
                contents.append(_content(sample))
            if number < count:
                seen.add(content)
                self._store(scored, sample, sizes, inputs)
            elif content not in seen:
                if number < count + _MOST_CALIBRATED:
                    held.add(sizes, inputs, None)
                if spec.held_back:
                    self._store(guide, sample, sizes, inputs)
        if not counts:
            raise InvalidError(f"{spec.file.name} holds no samples that can be read", "data")
        parts, groups = scored.finish(), timed_shapes(counts)
        self._add_notes(count, len(seen), len(chosen) > count and not held.finish())
        metric = spec.metric and (digests.file_digest(spec.metric[0]), spec.metric[1])
        return Dataset(
            identity=digests.of_values(contents, self._preprocessor_digest(), metric),
            origin=f"from {spec.file.name}",
            preprocessing=self._plan,
            shapes=self._axes,
            groups=[(dict(sizes), weight) for sizes, weight in groups.items()],
            parts=parts,
            calibration=held.finish() if task.scored else parts,
            held_back=guide.finish(),
            distinct=len(seen),
            classes_by_order=self._labels.by_order,
            highest_label=self._labels.highest,
            notes=self._notes,
        )

    def _checked(self) -> Iterator[Sample]:
        """Every label is checked, also of the samples that are not chosen."""
        for self._total, sample in enumerate(self._samples.stream, 1):  # noqa: B020
            if self._total > limits.DATA_ROWS:
                raise InvalidError(f"the limit is {limits.DATA_ROWS:,} samples", "data")
            if self._numbered:
                self._labels.number(sample)
            yield sample

    def _scored_of(self, chosen: int) -> int:
        if not (self._splits and self._task.scored):
            return min(chosen, self._spec.samples)
        if chosen < _FEWEST_TO_SPLIT:
            self._notes.append(
                f"{chosen} samples are too few to split, so all are scored and none calibrates "
                f"int8; give at least {_FEWEST_TO_SPLIT}"
            )
            return min(chosen, self._spec.samples)
        return min(self._spec.samples, chosen - min(self._most_held, chosen // _SHARE_HELD_BACK))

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
            made = self._preprocess(*values)
            ranks = {name: len(axes) for name, axes in self._axes.items()}
            return self._fitted(preprocessing.by_input(made, ranks), made)
        except Exception as error:
            problem = str(error) if isinstance(error, InvalidError) else in_words(error)
            raise InvalidError(f"{sample.place}: {problem}", "data") from error

    def _fitted(self, arrays: dict[str, Array], made: Any) -> tuple[Sizes, dict[str, Array]]:
        sizes: dict[str, int] = {}
        for name, array in arrays.items():
            axes = self._axes[name][1:]
            fits = len(axes) == array.ndim and all(
                size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
                for axis, size in zip(axes, array.shape, strict=True)
            )
            if not fits:
                shapes = data.spell(array.shape), data.spell(axes)
                raise InvalidError(
                    "{} has the shape {}, and the model takes {}".format(name, *shapes)
                )
        if self._generation and "input_ids" in arrays:
            self._generation.check_prompt(len(arrays["input_ids"]))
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
        self, parts: PartWriter, sample: Sample, sizes: Sizes, inputs: dict[str, Array]
    ) -> None:
        label = sample.label
        if self._numbered:
            label = self._labels.number(sample)
        elif self._generation and not self._spec.metric:
            label = str(label) if self._speech and label is not None else None
        elif isinstance(label, str) and self._samples.folders is None:
            with suppress(ValueError):  # a CSV has no types
                label = int(label) if label.strip().isdecimal() else float(label)
        elif hasattr(label, "dtype") and label.dtype.kind in "US":
            label = label.astype(str).tolist()
        try:
            parts.add(sizes, inputs, label)
        except ValueError as error:
            raise InvalidError(f"{sample.place}: {error}", "data") from error

    def _add_notes(self, count: int, distinct: int, none_held: bool) -> None:
        task, folders = self._task, self._samples.folders or []
        if not task.scored:
            return
        why = (
            "`samples` in `data` sets that"
            if count == self._spec.samples
            else "others are held back"
            if self._spec.held_back
            else "others calibrate int8"
        )
        numbers = [int(name) for name in folders if name.isdecimal()]
        notes = {
            f"{count:,} of {self._total:,} samples are scored; {why}": count < self._total,
            f"only {distinct:,} of them differ, and intervals count those": distinct < 0.9 * count,
            "every other sample repeats one that is scored, so none calibrates int8": (
                task.calibrate and none_held
            ),
            "no `label` was found, so cells are scored against the reference": not (
                self._samples.labelled
                or self._spec.metric
                or (self._generation and not self._speech)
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


def _content(sample: Sample) -> str:
    value = sample.values()[0]
    own = digests.file_digest(value) if isinstance(value, Path) else sample.key
    return digests.of_values(own, str(np.asarray(sample.label).tolist()))


def _axes(task: ReadData) -> dict[str, list[int | str]]:
    """Each input's axes, with a name wherever the data decide the size."""
    model, inputs = task.model, task.description.inputs
    found = {}
    for each, shape in zip(inputs, find_batch(model, inputs).shapes, strict=True):
        if not shape or BATCH in shape[1:]:
            problem = f"`data` needs inputs whose first axis is the batch, unlike {each.name}"
            raise InvalidError(problem, "data")
        spec = model.inputs.get(each.name, InputSpec())
        if (
            model.source in _OWN_SOURCES
            and task.description.recipe
            and not spec.shape
            and len(shape) == 4
        ):
            shape[2:] = ["height", "width"]  # its preprocessor knows better than its configuration
        found[each.name] = [
            model.sizes.get(axis, axis)
            if isinstance(axis, str)
            else axis or f"{each.name}_axis{at}"
            for at, axis in enumerate(shape)
        ]
    return found
