"""Read samples from a table: which columns hold the inputs, and which the label."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from harness import digests
from harness.data import tables
from harness.data.samples import (
    Kind,
    Sample,
    Samples,
    UnclearColumnsError,
    Wanted,
    given,
    kind_of_file,
)
from harness.errors import suggest
from harness.matrix.field_types import existing
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError

LABELS = (
    "label", "labels", "class", "target", "y", "sentiment", "category", "gold", "gold_label",
    "ground_truth", "truth",
)  # fmt: skip
# These count only for a model that answers with a number or a mask.
_FURTHER_LABELS = (
    "score", "similarity", "similarity_score", "relevance", "relevant", "rating", "mask",
    "annotation",
)  # fmt: skip
_GRADED_TASKS = ("regression", "reranking", "embedding", "segmentation")
_NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-\w.]+""")
_TRANSCRIPTS = ("transcript", "transcription", "text", "sentence")
_TAGS = ("ner_tags", "tags", "labels", "label", "ner", "pos_tags", "upos")
_ANSWERS = ("answers", "answer", "answer_text")
_PASSAGES = ("passage", "text", "document", "doc", "positive", "answer", "content")
_TEXT_PAIRS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"),
    ("text", "text_pair"), ("text_a", "text_b"), ("question1", "question2"),
    ("question", "sentence"), ("question", "context"), ("question", "passage"),
    ("anchor", "positive"), *(("query", name) for name in _PASSAGES),
)  # fmt: skip
_INPUTS: dict[Kind, tuple[str, ...]] = {
    "text": ("text", "sentence", "review", "content", "comment", "comment_text", "tweet", "prompt"),
    "image": ("image", "img", "picture", "image_path"),
    "audio": ("audio", "sound", "audio_path", "audio_filepath"),
}
_WORDS, _PATHS = ("tokens", "words"), ("path", "file", "filename", "file_name")
_CHAT = "messages"
_USUAL_NAMES = {_CHAT, *LABELS, *_WORDS, *_PATHS, *chain(*_INPUTS.values(), *_TEXT_PAIRS)}


@dataclass(frozen=True)
class _Columns:
    kind: Kind
    inputs: list[str]
    labels: list[str]  # one, or one for each class
    task: str | None = None
    may_be_empty: bool = False  # its label, which then lists no class


def read(spec: DataSpec, wanted: Wanted) -> Samples:
    named = [*(spec.text or []), *filter(None, [spec.image, spec.audio, spec.label])]
    names = {*_USUAL_NAMES, *map(tables.column_name, named)}
    rows = tables.rows(spec.file, names, has_header=not (named and all(map(str.isdecimal, named))))
    if (first := next(rows, None)) is None:
        raise InvalidError(f"{spec.file.name} has no rows under its column names", "data")
    columns = _columns(spec, wanted, first[1])
    used = [*columns.inputs, *columns.labels]
    has_negatives = (
        columns.inputs[1:] == ["positive"] and "negative" in first[1] and not columns.labels
    )

    def stream() -> Iterator[Sample]:
        for place, row in chain([first], rows):
            if columns.inputs[1:] == ["positive"] and not columns.labels:
                yield from _judged_pairs(place, row, columns.inputs[0], has_negatives)
            else:
                yield _sample(place, row, columns, spec.file.parent)

    summary = f"the {columns.kind} is in {' and '.join(columns.inputs)}"
    summary += f", and the label in {', '.join(columns.labels)}" if columns.labels else ""
    used += ["negative"] if has_negatives else []
    if unused := [name for name in first[1] if name and name not in used]:
        summary += f" (not used: {', '.join(unused)[:80]})"
    class_names = tables.class_names(spec.file, columns.labels[0]) if columns.labels else None
    labelled = bool(columns.labels) or has_negatives
    return Samples(columns.kind, labelled, stream(), summary, columns.task, class_names=class_names)


def _columns(spec: DataSpec, wanted: Wanted, row: dict[str, Any]) -> _Columns:
    kind, inputs = _input_columns(spec, wanted, row)
    rest = [name for name in row if name not in inputs]

    def label(*usual: str) -> list[str]:
        found = (
            label_column(spec, rest) if spec.label else next((n for n in usual if n in rest), None)
        )
        return [found] if found else []

    lists_words = inputs[0] in _WORDS and isinstance(_parsed(row[inputs[0]]), list)
    if kind == "text" and not inputs[1:] and (lists_words or wanted.task == "token_classification"):
        tags = label(*_TAGS)
        return _Columns(kind, inputs, tags, "token_classification" if tags or lists_words else None)
    is_question = inputs == ["question", "context"] and wanted.task in (None, "question_answering")
    if wanted.task == "question_answering" or (is_question and set(_ANSWERS) & set(rest)):
        return _Columns(kind, inputs, label(*_ANSWERS), "question_answering")
    may_be_speech = wanted.is_empty and set(_TRANSCRIPTS) & set(rest)
    if kind == "audio" and (wanted.task == "speech_recognition" or may_be_speech):
        return _Columns(kind, inputs, label(*_TRANSCRIPTS, "label"))
    flags = [tables.column_name(name) for name in wanted.classes]
    if wanted.task == "multi_label" and not spec.label and flags and set(flags) <= set(rest):
        return _Columns(kind, inputs, flags)
    found = label_column(spec, rest)
    further = (
        label(*_FURTHER_LABELS) if wanted.task in _GRADED_TASKS or wanted.class_count == 1 else []
    )
    return _Columns(
        kind,
        inputs,
        [found] if found else further,
        may_be_empty=wanted.task == "multi_label" or wanted.is_empty,
    )


def _input_columns(spec: DataSpec, wanted: Wanted, row: dict[str, Any]) -> tuple[Kind, list[str]]:
    names = list(row)
    chosen: dict[Kind, list[str]] = {
        "text": spec.text or [],
        "image": [spec.image] if spec.image else [],
        "audio": [spec.audio] if spec.audio else [],
    }
    for kind, columns in chosen.items():
        if columns:
            return kind, [_named(spec, kind, column, names) for column in columns]
    pairs = [[*pair] for pair in _TEXT_PAIRS if {*pair} <= {*names}]
    tags_words = wanted.task == "token_classification"
    words = [
        [n] for n in _WORDS if n in names and (tags_words or isinstance(_parsed(row[n]), list))
    ]
    words = words if tags_words or not wanted.task else []
    texts = (
        pairs
        or (words if set(_TAGS) & set(names) else [])
        or [[n] for n in names if n in _INPUTS["text"]]
        or words
        or ([[_CHAT]] if _CHAT in names else [])
    )
    found: list[tuple[Kind, list[str]]] = [("text", columns) for columns in texts]
    found += [(kind, [n]) for kind in ("image", "audio") for n in names if n in _INPUTS[kind]]
    if not found[len(texts) :]:
        paths = (name for name in names if name in _PATHS)
        found += [(held, [n]) for n in paths if (held := kind_of_file(str(row[n]).strip()))][:1]
    usable = [option for option in found if wanted.takes in (None, option[0])]
    if len(usable) != 1:
        flag = "--text" if wanted.takes == "text" else "`text` (or --text), `image` or `audio`"
        may_clear_up = usable[1:] or set(_WORDS) & set(names)
        raise (UnclearColumnsError if may_clear_up else InvalidError)(
            f"name the column of {spec.file.name} that holds the inputs with {flag}; its first row "
            f"names: {', '.join(names)[:200]}; if that is no header, "
            "give the columns' numbers, as in --text 1",
            "data",
        )
    return usable[0]


def label_column(spec: DataSpec, names: list[str]) -> str | None:
    """Return the one that is named, or else the one with a usual name, if any."""
    if spec.label:
        return _named(spec, "label", spec.label, names)
    found = [name for name in names if name.lower() in LABELS]
    found = ["label"] if "label" in found else found
    if found[1:]:
        problem = f"both {' and '.join(found)} could be the label; set `label` (or --label)"
        raise InvalidError(problem, "data")
    return found[0] if found else None


def _named(spec: DataSpec, key: str, wanted: str, names: list[str]) -> str:
    for name in names:
        if name.lower() == tables.column_name(wanted):
            return name
    raise InvalidError(f"{spec.file.name} has no '{wanted}'; {suggest(wanted, names)}", "data", key)


def _sample(place: str, row: dict[str, Any], columns: _Columns, folder: Path) -> Sample:
    labels = [_label(place, row, name, columns, folder) for name in columns.labels]
    label = labels if labels[1:] else labels[0] if labels else None
    if columns.kind != "text":
        key, file = _file_in(_present(place, row, columns.inputs[0]), folder, place)
        return Sample(place, key, given(file), label)
    if columns.task == "token_classification":
        words = _listed(_present(place, row, columns.inputs[0]))
        if label is not None and len(label) != len(words):
            raise InvalidError(f"{place} has {len(words)} words and {len(label)} tags", "data")
        return Sample(place, digests.of_values(words), given(list(map(str, words))), label)
    if columns.inputs == [_CHAT] and isinstance(chat := _parsed(_present(place, row, _CHAT)), list):
        messages = _unanswered(place, chat)
        return Sample(place, digests.of_values(messages), given(messages), label)
    texts = [_text(place, _present(place, row, name), name) for name in columns.inputs]
    return Sample(place, digests.of_values(*texts), given(*texts), label)


def _unanswered(place: str, chat: list[Any]) -> list[dict[str, str]]:
    """Return a conversation without its last answer, which the model is to give."""
    if not all(isinstance(m, dict) and m.get("role") and m.get("content") for m in chat):
        raise InvalidError(f"{place}: each message needs a `role`, and a text as `content`", "data")
    messages = [{"role": m["role"], "content": _text(place, m["content"], _CHAT)} for m in chat]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InvalidError(f"{place} has no message to answer", "data")
    return messages


def _label(place: str, row: dict[str, Any], name: str, columns: _Columns, folder: Path) -> Any:
    if columns.task == "question_answering":
        return _answers(row.get(name))
    if columns.may_be_empty and row.get(name) == "":
        return []
    value = _present(place, row, name)
    if columns.task == "token_classification":
        return _listed(value)
    is_file = isinstance(value, dict) and "bytes" in value
    if columns.kind == "image" and (is_file or kind_of_file(str(value)[-200:]) == "image"):
        return _file_in(value, folder, place)[1]  # a mask
    return _parsed(value)


def _present(place: str, row: dict[str, Any], name: str) -> Any:
    value = row.get(name)
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or (isinstance(value, str) and not value[:1000].strip()):
        raise InvalidError(f"{place} has no {name}", "data")
    return value


def _text(place: str, value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InvalidError(f"{place}: its {name} is a {type(value).__name__}, not a text", "data")
    return str(value).replace("\r\n", "\n")  # as a spreadsheet saves a line break within a cell


def _parsed(value: Any) -> Any:
    """Read a list or a dict that was saved into a CSV as Python or NumPy prints it."""
    if not (isinstance(value, str) and value[:1] in ("[", "{") and len(value) < 10**6):
        return value
    text = _NUMPY_ARRAY.sub(r"\1", value)
    if text[0] == "[" and not _QUOTED.sub("", text[1:-1]).strip():  # NumPy leaves out the commas
        text = f"[{', '.join(_QUOTED.findall(text))}]"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return value


def _listed(value: Any) -> list[Any]:
    value = _parsed(value)
    return value if isinstance(value, list) else str(value).split()


def _answers(value: Any) -> list[str]:
    """List the right answers to a question. With none, it has no answer."""
    parsed = _parsed(value)
    is_text = (
        isinstance(value, str)
        and isinstance(parsed, list)
        and not all(isinstance(a, str | dict) for a in parsed)
    )
    value = value if is_text else parsed
    value = value.get("text") if isinstance(value, dict) else value
    answers = value if isinstance(value, list) else [] if value in (None, "") else [value]
    return [str(answer.get("text") if isinstance(answer, dict) else answer) for answer in answers]


def _judged_pairs(place: str, row: dict[str, Any], column: str, labelled: bool) -> Iterator[Sample]:
    """Give a pair for each passage of a row that lists a query's positive and negative ones."""
    query = _text(place, _present(place, row, column), column)
    for relevance, name in enumerate(("negative", "positive")):
        passages = _parsed(row.get(name)) or []
        for passage in passages if isinstance(passages, list) else [passages]:
            texts = query, _text(place, passage, name)
            yield Sample(
                place, digests.of_values(*texts), given(*texts), relevance if labelled else None
            )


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
