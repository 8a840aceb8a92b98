"""The samples of a model's `data`, from a table, a folder of images or an .npz."""

import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from harness import digests
from harness.data import tables
from harness.data import values as data
from harness.errors import suggest
from harness.matrix.field_types import existing
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError, one_line

Kind = Literal["arrays", "text", "image", "audio"]

_TEXT_PAIRS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"),
    ("text", "text_pair"), ("question1", "question2"), ("question", "sentence"),
    ("query", "passage"),
)  # fmt: skip
_TRANSCRIPTS = ("transcript", "transcription", "text", "sentence")
_USUAL = {
    "text": ("text", "sentence", "review", "content", "comment", "tweet", "prompt"),
    "image": ("image", "img", "picture", "image_path"),
    "audio": ("audio", "sound", "audio_path"),
    "path": ("path", "file", "filename", "file_name"),
    "label": ("label", "labels", "class", "target", "y", "sentiment", "category"),
}


@dataclass(frozen=True)
class Sample:
    place: str  # in words, for a message
    key: str  # the same wherever the sample stands
    values: Callable[[], tuple[Any, ...]]  # texts, a file, or a dict of arrays
    label: Any = None


@dataclass(frozen=True)
class Samples:
    kind: Kind
    labelled: bool
    stream: Iterator[Sample]
    folders: list[str] | None = None  # in order of name, where they are the classes


def samples_of(
    spec: DataSpec, inputs: list[str], scratch: Path, classes: bool = True, speech: bool = False
) -> Samples:
    """Without `classes`, a folder's subfolders are left out, and every other file is tried.

    With `speech`, a table's text is its label.
    """
    suffix = spec.file.suffix.lower()
    if spec.file.is_dir() or not classes:
        return _folder(spec.file, classes)
    if suffix == ".npz":
        return _arrays(spec, inputs, scratch)
    if suffix in tables.SUFFIXES:
        return _table(spec, speech)
    kinds = "a table (.csv, .tsv, .jsonl or .parquet), an .npz, or a folder of images"
    raise InvalidError(f"{spec.file.name} is not {kinds}", "data")


def _folder(path: Path, classes: bool) -> Samples:
    def pictures(folder: Path, label: str | None) -> Iterator[Sample]:
        for file in sorted(folder.rglob("*")) if label else digests.visible_files(folder):
            name = file.relative_to(path)
            if not classes or (_is_picture(file.name) and not any(map(_is_hidden, name.parts))):
                yield Sample(name.as_posix(), name.as_posix(), _given(file), label)

    if not path.is_dir():
        return Samples("image", False, iter([Sample(path.name, path.name, _given(path))]))
    folders = sorted(f.name for f in path.iterdir() if f.is_dir() and not _is_hidden(f.name))
    if not (classes and folders):
        return Samples("image", False, pictures(path, None))
    if loose := next(pictures(path, None), None):
        problem = f"{loose.place} lies beside the class folders of {path.name}; move it into one"
        raise InvalidError(problem, "data")
    stream = chain.from_iterable(pictures(path / name, name) for name in folders)
    return Samples("image", True, stream, folders)


def _is_picture(name: str) -> bool:
    return Path(name).suffix.lower() in Image.registered_extensions()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _given(*values: Any) -> Callable[[], tuple[Any, ...]]:
    return lambda: values


def _table(spec: DataSpec, speech: bool) -> Samples:
    rows = tables.rows(spec.file)
    if (first := next(rows, None)) is None:
        raise InvalidError(f"{spec.file.name} has no rows under its column names", "data")
    transcripts = [name for name in first[1] if speech and name in _TRANSCRIPTS]
    kind, columns = _input_columns(
        spec, {k: v for k, v in first[1].items() if k not in transcripts}
    )
    given = spec.label or next(iter(transcripts), None)
    label = _column(spec, "label", given, [name for name in first[1] if name not in columns])

    def sample(place: str, row: dict[str, Any]) -> Sample:
        for name in filter(None, [*columns, label]):
            if row.get(name) is None or str(row[name])[:1000].strip() == "":
                raise InvalidError(f"{place} has no {name}", "data")
        if kind == "text":  # a spreadsheet saves a line break within a cell in its own way
            texts = [str(row[name]).replace("\r\n", "\n") for name in columns]
            return Sample(place, digests.of_values(*texts), _given(*texts), row.get(label or ""))
        key, file = _file_in(row[columns[0]], spec.file.parent, place)
        return Sample(place, key, _given(file), row.get(label or ""))

    return Samples(kind, bool(label), (sample(*row) for row in chain([first], rows)))


def _file_in(value: Any, folder: Path, place: str) -> tuple[str, Path | bytes]:
    if isinstance(value, dict):  # as Hugging Face stores files in Parquet
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return digests.of_bytes(value), value
    try:
        name = str(value).strip().replace("\\", "/")
        return name, existing(name, folder)
    except ValueError as error:
        raise InvalidError(f"{place}: {error}", "data") from None


def _input_columns(spec: DataSpec, row: dict[str, Any]) -> tuple[Kind, list[str]]:
    names = list(row)
    kinds: dict[Kind, list[str] | None] = {
        "text": spec.text,
        "image": [spec.image] if spec.image else None,
        "audio": [spec.audio] if spec.audio else None,
    }
    for kind, given in kinds.items():
        if given:
            return kind, [str(_column(spec, kind, wanted, names)) for wanted in given]
    found: list[tuple[Kind, list[str]]] = [("text", [*p]) for p in _TEXT_PAIRS if {*p} <= {*names}]
    found = found or [(kind, [name]) for kind in kinds for name in names if name in _USUAL[kind]]
    paths = [name for name in names if name in _USUAL["path"]]
    found = found or [("image" if _is_picture(str(row[n])) else "audio", [n]) for n in paths]
    if len(found) != 1:
        raise InvalidError(
            f"name the column of {spec.file.name} that holds the inputs with `text`, `image` or "
            f"`audio`; its first row names: {', '.join(names)[:200]}",
            "data",
        )
    return found[0]


def _column(spec: DataSpec, key: str, given: str | None, names: list[str]) -> str | None:
    """The one that is given, or else the one with a usual name, if any."""
    wanted = [tables.column_name(given)] if given else _USUAL[key]
    found = [name for name in names if name.lower() in wanted]
    found = [key] if key in found else found
    if given and not found:
        problem = f"{spec.file.name} has no '{given}'; {suggest(given, names)}"
        raise InvalidError(problem, "data", key)
    if found[1:]:
        raise InvalidError(f"both {' and '.join(found)} could be the {key}; set `{key}`", "data")
    return found[0] if found else None


def arrays_in(spec: DataSpec, scratch: Path) -> tuple[dict[str, Any], Any]:
    """An .npz's arrays, unpacked so that they can be mapped, and apart from them its labels."""
    arrays = {}
    try:
        with zipfile.ZipFile(spec.file) as archive:
            for number, member in enumerate(archive.namelist()):
                with archive.open(member) as packed, (scratch / f"{number}.npy").open("wb") as file:
                    shutil.copyfileobj(packed, file)
                arrays[member.removesuffix(".npy")] = np.load(file.name, mmap_mode="r")
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        problem = f"{spec.file.name} does not hold plain arrays, as np.savez writes them"
        raise InvalidError(f"{problem}: {one_line(error)}", "data") from error
    counts = {name: array.shape[0] if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or not all(counts.values()):
        problem = f"every array of {spec.file.name} needs a row for each sample, and they have"
        raise InvalidError(f"{problem} {counts}", "data")
    label = _column(spec, "label", spec.label, list(arrays)) if len(arrays) > 1 else None
    return arrays, arrays.pop(label) if label else None


def _arrays(spec: DataSpec, inputs: list[str], scratch: Path) -> Samples:
    arrays, labels = arrays_in(spec, scratch)
    if labels is not None and not spec.label and (lacking := set(inputs) - set(arrays)):
        usual = [name for name in lacking if name.lower() in _USUAL["label"]]
        arrays, labels = (arrays | {usual[0]: labels}, None) if usual else (arrays, labels)
    count = len(next(iter(arrays.values())))

    def row(number: int) -> Callable[[], tuple[Any, ...]]:
        return lambda: (
            {name: data.take(a, np.array([number]), 0)[0] for name, a in arrays.items()},
        )

    def stream() -> Iterator[Sample]:
        step = max(1, 2**22 // max(array[0].nbytes or 1 for array in arrays.values()))
        for start in range(0, count, step):
            numbers = np.arange(start, min(count, start + step))
            pieces = [data.take(array, numbers, 0) for array in arrays.values()]
            own = None if labels is None else data.take(labels, numbers, 0)
            for at, number in enumerate(numbers.tolist()):
                key = digests.of_bytes(*(piece[at].tobytes() for piece in pieces))
                label = None if own is None else own[at].copy()
                yield Sample(f"{spec.file.name}, row {number}", key, row(number), label)

    return Samples("arrays", labels is not None, stream())
