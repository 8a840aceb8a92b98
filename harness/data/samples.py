"""The samples of a model's `data`, as every layout gives them."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from harness import digests
from harness.protocol.failures import InvalidError

Kind = Literal["arrays", "text", "image", "audio"]

_SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au")
_UNREADABLE = (".heic", ".heif", ".jxl", ".raw", ".cr2", ".nef", ".dng", ".m4a", ".aac", ".wma")


@dataclass(frozen=True)
class Sample:
    place: str  # in words, for a message
    key: str  # the same wherever the sample stands
    values: Callable[[], tuple[Any, ...]]  # texts, a list of words, a file, or a dict of arrays
    label: Any = None

    def decoded(self, kind: Kind) -> tuple[Any, ...]:
        """Return its values, with a picture's or a sound's file opened."""
        values = self.values()
        if kind not in ("image", "audio"):
            return values
        try:
            file = io.BytesIO(values[0]) if isinstance(values[0], bytes) else values[0]
            return tuple(medium(kind).decode(file))
        except Exception as error:  # each format has its own ways to be damaged
            name = values[0].name if isinstance(values[0], Path) else "its file"
            raise InvalidError(f"{self.place}: cannot read {name} as {kind}", "data") from error


@dataclass(frozen=True)
class Samples:
    kind: Kind
    labelled: bool
    stream: Iterator[Sample]
    summary: str  # which columns or files were taken for what
    task: str | None = None  # the only one that this layout can be for
    folders: list[str] | None = None  # in order of name, where they are the classes
    class_names: list[str] | None = None  # the data's own, by the numbers that its labels are
    corpus: Callable[[], Iterable[str]] | None = None  # the passages that its queries search
    passed_over: Counter[str] = field(default_factory=Counter)  # by why; it grows with the stream


@dataclass(frozen=True)
class Wanted:
    """What is known of the model when its data are read. Before it is loaded, that is nothing."""

    inputs: Sequence[str] = ()
    takes: Kind | None = None
    task: str | None = None
    classes: Sequence[str] = ()
    class_count: int | None = None

    @property
    def is_empty(self) -> bool:
        return not self.inputs


class UnclearColumnsError(InvalidError):
    """The columns can be read in several ways, and the model may yet tell which."""


def medium(kind: Kind) -> Any:
    """Import the module that preprocesses a kind of sample."""
    return import_module(f"harness.data.media.{kind}")


def given(*values: Any) -> Callable[[], tuple[Any, ...]]:
    return lambda: values


def kind_of_file(name: str) -> Kind | None:
    suffix = Path(name).suffix.lower()
    if suffix in _SOUNDS:
        return "audio"
    return "image" if suffix in Image.registered_extensions() else None


def is_unreadable_medium(name: str) -> bool:
    return Path(name).suffix.lower() in _UNREADABLE


def by_query(samples: Samples) -> Samples:
    """Gather pairs into one sample for each query, with its passages and their labels."""
    pairs: dict[str, list[tuple[str, Any]]] = {}
    places: dict[str, str] = {}
    for sample in samples.stream:
        query, passage = sample.values()
        pairs.setdefault(query, []).append((passage, sample.label))
        places.setdefault(query, sample.place)

    def stream() -> Iterator[Sample]:
        for query, judged in pairs.items():
            passages, labels = map(list, zip(*sorted(judged, key=str), strict=True))
            key = digests.of_values(query, passages)
            yield Sample(
                places[query], key, given(query, passages), labels if samples.labelled else None
            )

    def corpus() -> Iterable[str]:
        return (passage for judged in pairs.values() for passage, _ in judged)

    return replace(samples, stream=stream(), corpus=samples.corpus or corpus)
