"""Read labels as a task needs them. A whole column is read in one way: as names, or as numbers."""

import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness.data.samples import Sample, Samples
from harness.errors import suggest
from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array
from harness.tasks.segmentation import VOID

NO_LABEL = "-1"
_MOST_VALUES = 100_000  # that are told apart in a column
_INTEGER = re.compile(r"([-+]?\d{1,9})([.,]0*)?")
_SEPARATORS = re.compile(r"[,;|]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_MASKS_SURVEYED = 50
# Of the 91 class numbers that COCO once had.
_NOT_IN_COCO_80 = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


class LabelColumn:
    """What a first reading of all samples has shown of their labels."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # each value as text, and where it first stands
        self.lengths: set[int] = set()  # of the labels that are lists
        self.holds_arrays, self.mask_files = False, 0
        self.highest: tuple[int, str] | None = None  # in an array, and where that stands
        self._holds_void = False

    def add(self, sample: Sample) -> None:
        label = sample.label
        if _is_file(label):
            self.mask_files += 1
            if self.mask_files <= _MASKS_SURVEYED:
                self.add_array(_mask(label, sample.place), sample.place)
        elif isinstance(label, np.ndarray) and label.size > 1:
            self.holds_arrays = True
            self.add_array(label, sample.place)
        elif label is not None and len(self.places) < _MOST_VALUES:
            if isinstance(label, list):
                self.lengths.add(len(label))
            for value in _values_in(label):
                self.places.setdefault(_folded(value), sample.place)

    def add_array(self, label: Array, place: str) -> None:
        if label.dtype.kind in "iuf":
            here = int(np.nan_to_num(label[label != VOID].max(initial=0))), place
            self.highest = max(self.highest or here, here)
            self._holds_void |= label.ndim > 1 and bool((label == VOID).any())

    @property
    def values(self) -> set[str]:
        return set(map(plain, self.places))

    @property
    def holds_fractions(self) -> bool:
        numbers = [number_in(text) for text in self.places]
        return any(number % 1 for number in numbers if number) and None not in numbers

    @property
    def holds_black_and_white_masks(self) -> bool:
        """Beside 0 alone, 255 is the foreground, and not a pixel without a class."""
        return self._holds_void and self.highest is not None and self.highest[0] == 0

    def marks_unlabelled_rows(self, classes: Sequence[object], count: int | None) -> bool:
        """Say whether -1 stands for no label, as in GLUE. Beside only 0 and 1 it may be a class."""
        if NO_LABEL not in self.values or self.lengths or [NO_LABEL] in classes:
            return False
        others = self.values - {NO_LABEL}
        return not (others == {"1"} or (others == {"0", "1"} and count not in (1, 2)))


class Labels:
    """Turns each sample's label into what its task scores: see `Task.label_kind`."""

    def __init__(
        self,
        kind: str,
        column: LabelColumn,
        classes: list[list[str]],
        samples: Samples,
        prefers_names: bool = False,
        masks_count_from_1: bool = False,
    ) -> None:
        """With `prefers_names`, the model's classes are the very values that it was trained on."""
        # Where the model has no names, folders count in order of name, as they did in training.
        self.by_order = not classes and not all(map(str.isdecimal, samples.folders or []))
        self.classes = [[name] for name in samples.folders or []] if self.by_order else classes
        self.notes: list[str] = []
        self._kind, self._column, self._prefers_names = kind, column, prefers_names
        self._black_and_white = column.holds_black_and_white_masks
        self._masks_count_from_1 = masks_count_from_1 and kind == "mask"
        if self._masks_count_from_1:
            column.highest = None
            self.notes.append(
                "as its processor says, masks count classes from 1, and 0 is not scored"
            )
        elif self._black_and_white:
            self.notes.append("the masks hold only 0 and 255, so 255 is taken for class 1")
        spellings = [{plain(name) for name in names} for names in self.classes]
        counts = Counter(name for names in spellings for name in names)
        self._names = {n: at for at, names in enumerate(spellings) for n in names if counts[n] == 1}
        self._shared = {name for name, count in counts.items() if count > 1}
        places = {
            part: place for text, place in column.places.items() for part in self._parts(text)
        }
        lengths = column.lengths or {len(self._parts(text)) for text in column.places}
        has_a_flag_each = len(lengths) == 1 and min(lengths) == max(2, len(classes) or min(lengths))
        self._are_flags = (
            kind in ("class", "classes") and has_a_flag_each and places.keys() <= {"0", "1"}
        )
        self._numbers: dict[str, int] = {}
        if kind in ("class", "classes", "tags", "boxes") and not self._are_flags:
            self._numbers = self._class_numbers(places, samples.class_names)
            column.highest = max(
                ((self._numbers[v], places[v]) for v in places), default=column.highest
            )
        with_comma = [text for text in column.places if "," in text]
        if kind == "number" and with_comma and all(map(_THOUSANDS.fullmatch, with_comma)):
            problem = f"the comma in '{with_comma[0]}' may mark thousands or decimals"
            raise _invalid(
                column.places[with_comma[0]], f"{problem}; write the numbers without one"
            )

    def read(self, sample: Sample) -> Any:
        label, kind = sample.label, self._kind
        if kind == "transcript":
            return str(label)
        if kind == "answers":
            return label
        if kind == "relevance" or (kind == "similarity" and isinstance(label, list)):
            return [self._number(value, sample) for value in label]
        if kind in ("number", "similarity"):
            return self._number(label, sample)
        if kind == "boxes":
            if not isinstance(label, dict) or "boxes" not in label:
                raise _invalid(sample.place, "expected boxes, in COCO's JSON or in YOLO's labels")
            pairs = zip(label["classes"], label["boxes"], strict=True)
            return [[self._numbers[plain(name)], *box] for name, box in pairs]
        if _is_file(label) or (isinstance(label, np.ndarray) and label.size > 1):
            return self._array(
                _mask(label, sample.place) if _is_file(label) else label, sample.place
            )
        if kind == "mask":
            raise _invalid(sample.place, "expected a mask")
        parts = [part for value in _values_in(label) for part in self._parts(_folded(value))]
        if self._are_flags:
            return np.array(parts, np.int8)
        if kind == "class" and len(parts) != 1:
            raise _invalid(
                sample.place, "expected one class; for several, give `task: multi_label`"
            )
        numbers = [self._numbers[part] for part in parts]
        return numbers[0] if kind == "class" else numbers

    def _array(self, label: Array, place: str) -> Array:
        if label.dtype.kind not in "iubf" or (label.dtype.kind == "f" and (label % 1).any()):
            raise _invalid(place, "expected class numbers; for other tasks give a `metric`")
        label = label if label.dtype.kind in "iu" else label.astype(np.int32)
        if self._masks_count_from_1:
            label = np.where(label == VOID, -1, label.astype(np.int16) - 1)
        elif self._black_and_white:
            return np.asarray(label == VOID, np.uint8)
        self._column.add_array(label, place)
        return label

    def _parts(self, text: str) -> list[str]:
        """Several classes may be written as "billing; refund"."""
        several = self._kind == "classes" and text not in self._names
        return [*filter(None, map(plain, _SEPARATORS.split(text) if several else [text]))]

    def _number(self, value: Any, sample: Sample) -> float:
        if (number := number_in(plain(value))) is None:
            raise _invalid(sample.place, f"expected a number as the label, not '{str(value)[:60]}'")
        return number

    def _class_numbers(self, places: dict[str, str], own_names: list[str] | None) -> dict[str, int]:
        indices = {v: index for v in places if (index := self._index(v)) is not None}
        if (
            own_names
            and self.classes[1:]
            and all(map(str.isdecimal, places.keys() - {"-1", "-100"}))
        ):
            return self._by_own_names({value: int(value) for value in places}, own_names, places)
        if self._kind == "boxes" and len(self.classes) == 91 and self._names.get("person") == 1:
            kept = [number for number in range(91) if number not in _NOT_IN_COCO_80]
            indices = {value: kept[index] for value, index in indices.items() if 0 <= index < 80}
        # The one name of a single score is that of class 1.
        names = {
            v: self._names[v] + (len(self.classes) == 1 and self._kind == "class")
            for v in places
            if v in self._names
        }
        if (
            len(names) == len(places) == len(indices)
            and names != indices
            and not self._prefers_names
        ):
            first = min(places)
            problem = f"'{first}' is the name of one class and the number of another"
            raise _invalid(places[first], f"{problem}; write LABEL_{first} for the number")
        if any(map(_INTEGER.fullmatch, self._names)):  # so names and numbers cannot be mixed
            numbers = names if len(names) >= len(indices) else indices
        else:
            numbers = indices | names
        for value in (value for value in places if value not in numbers):
            raise _invalid(places[value], self._unknown(value))
        return numbers

    def _index(self, value: str) -> int | None:
        if not (found := _INTEGER.fullmatch(value.removeprefix("label "))):
            return None
        number = int(found[1])
        if number < 0:  # such a tag is not scored, and a model without names may answer -1
            return number if self._kind == "tags" or not self.classes else None
        return number if not self.classes or number < max(2, len(self.classes)) else None

    def _by_own_names(
        self, indices: dict[str, int], own_names: list[str], places: dict[str, str]
    ) -> dict[str, int]:
        """Match the data's classes to the model's by name, or by a start such as "neg"."""
        matches = [
            [self._names[own]]
            if own in self._names
            else [
                at
                for n, at in self._names.items()
                if n.startswith(own) or (len(n) > 2 and own.startswith(n))
            ]
            for own in map(plain, own_names)
        ]
        if not any(matches) and len(own_names) == len(self.classes):
            self.notes.append(
                "the data and the model name their classes differently, so numbers match them"
            )
            return indices
        for value, index in indices.items():
            if index >= len(matches) or (index >= 0 and len(matches[index]) != 1):
                raise _invalid(
                    places[value], self._unknown((*own_names, value)[min(index, len(own_names))])
                )
        return {
            value: matches[index][0] if index >= 0 else index for value, index in indices.items()
        }

    def _unknown(self, value: str) -> str:
        if value in self._shared:
            return f"several classes are named '{value}'; give its number"
        expected = "a class's number, since the model has no names for its classes"
        if self.classes:
            names = suggest(value, [aliases[0] for aliases in self.classes])
            expected = f"a number from 0 to {len(self.classes) - 1}, or a name: {names}"
        return f"unknown label '{value[:60]}'; expected {expected}"


def plain(value: Any) -> str:
    """Spell a label in one way, so that `1.0`, `1` and `true` agree, and letter case is ignored."""
    text = _folded(value)
    text = {"true": "1", "false": "0"}.get(text, text)
    return str(int(found[1])) if (found := _INTEGER.fullmatch(text)) else text


def _folded(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return " ".join(text.replace("_", " ").casefold().split())


def _values_in(label: Any) -> list[Any]:
    if isinstance(label, dict):
        return list(label.get("classes", [label]))
    return label if isinstance(label, list) else [label]


def _is_file(label: Any) -> bool:
    return isinstance(label, Path | bytes) and not isinstance(label, np.generic)


def number_in(text: str) -> float | None:
    """Read a finite number, which may have a decimal comma."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _mask(file: Path | bytes, place: str) -> Any:
    try:
        with Image.open(
            io.BytesIO(file) if isinstance(file, bytes) else file, formats=["PNG", "TIFF", "BMP"]
        ) as picture:
            mask = np.asarray(picture)
    except (OSError, Image.DecompressionBombError):
        raise _invalid(place, "cannot read its mask as a PNG, TIFF or BMP") from None
    if mask.ndim != 2:
        raise _invalid(place, "its mask has colours; each pixel must hold a class's number")
    return mask.astype(np.uint8) if mask.dtype == bool else mask


def _invalid(place: str, problem: str) -> InvalidError:
    return InvalidError(f"{place}: {problem}", "data", "label")
