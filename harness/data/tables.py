"""Stream the rows of a table: CSV, TSV, JSON, JSON Lines, Parquet, SQuAD's JSON or CoNLL."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TextIO

from harness.matrix import limits
from harness.protocol.failures import InvalidError, one_line

_CONLL = (".conll", ".iob", ".iob2", ".bio")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", *_CONLL)
Row = tuple[str, dict[str, Any]]  # where it stands, and its values by column

_DELIMITERS = ",;\t"
_LONGEST_FIELD = 2**24
_MOST_TITLE_LINES = 5
_TAGGED_WORD = re.compile(r"\S+\s.*?(?<!\S)(O|[BIESLU]-\S+)")


def rows(path: Path, usual: Collection[str] = (), has_header: bool = True) -> Iterator[Row]:
    """Give the rows that are not empty, with column names in lower case.

    A line that holds one of the `usual` names is the header, and a title above it is skipped.
    Without a header, the columns are named by their numbers.
    """
    if path.stat().st_size > limits.TABLE_BYTES:
        raise _invalid(f"{path.name} is over the limit of {limits.TABLE_BYTES >> 30} GiB")
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            found = _parquet(path)
        elif "json" in suffix:
            found = _json(path)
        else:
            found = _conll(path) if _is_conll(path) else _delimited(path, usual, has_header)
        for place, row in found:
            if any(value is not None and value != "" for value in row.values()):
                yield f"{path.name}, {place}", {column_name(key): row[key] for key in row}
    except UnicodeDecodeError:
        raise _invalid(f"{path.name} is not UTF-8 text; save it as CSV UTF-8") from None


def column_name(text: str) -> str:
    return text.strip().lower()


def class_names(path: Path, column: str) -> list[str] | None:
    """Return the names that a Parquet file of Hugging Face's keeps for a column's class numbers."""
    if path.suffix.lower() != ".parquet":
        return None
    import pyarrow.parquet

    stored = (pyarrow.parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}")
    features = json.loads(stored).get("info", {}).get("features", {})
    feature: Any = next(
        (value for key, value in features.items() if column_name(key) == column), {}
    )
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    names: list[str] | None = feature.get("names")
    return names


def document(path: Path) -> Any:
    """Read a file that is one JSON value, or return None for JSON Lines."""
    with path.open(encoding="utf-8-sig") as file:
        starts = [line for line in islice(file, 2) if line.startswith("{")]
        if len(starts) == 2 or path.suffix.lower() != ".json":
            return None
        if path.stat().st_size > limits.JSON_BYTES:
            raise _invalid(
                f"{path.name} is over the limit of {limits.JSON_BYTES >> 20} MiB; use JSON Lines"
            )
        file.seek(0)
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return None
            raise _invalid(f"{path.name}, line {error.lineno} is not JSON: {error.msg}") from None


def _delimited(path: Path, usual: Collection[str], has_header: bool) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(
            islice(((n, line) for n, line in enumerate(file) if line.strip()), _MOST_TITLE_LINES)
        )
        if any("\0" in line for _, line in lines[:1]):
            raise _invalid(f"{path.name} is not UTF-8 text; save it as CSV UTF-8")
        delimiters = (
            "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
        ) + _DELIMITERS

        def names_in(line: str) -> list[str]:
            return max((next(csv.reader([line], delimiter=d), []) for d in delimiters), key=len)

        lines = [(number, line) for number, line in lines if not line.startswith("sep=")] or [
            (0, "")
        ]
        headers = (
            entry for entry in lines if any(column_name(n) in usual for n in names_in(entry[1]))
        )
        first = names_in(lines[0][1])
        skipped, header = next(headers, lines[0]) if has_header else lines[0]
        delimiter = max(delimiters, key=lambda d: len(next(csv.reader([header], delimiter=d), [])))
        names = [] if has_header else [str(number + 1) for number in range(len(first))]
        quoting = _tsv_quoting(file, skipped, header) if delimiter == "\t" else csv.QUOTE_MINIMAL
        yield from _records(file, path, skipped, names, delimiter=delimiter, quoting=quoting)


def _tsv_quoting(file: TextIO, skipped: int, header: str) -> Any:
    """Most programs write a TSV's quotes as they are, but a spreadsheet puts fields in quotes."""
    tabs = header.count("\t")
    file.seek(0)
    line_is_row = all(
        line.count("\t") == tabs for line in islice(file, skipped, None) if line.strip()
    )
    file.seek(0)
    reader = csv.reader(islice(file, skipped, None), delimiter="\t", strict=True)
    try:
        for number, values in enumerate(reader, 1):
            if (line_is_row and reader.line_num != number) or any(values[tabs + 1 :]):
                return csv.QUOTE_NONE
    except csv.Error:
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _records(
    file: TextIO, path: Path, skipped: int, names: list[str], **dialect: Any
) -> Iterator[Row]:
    file.seek(0)
    reader = csv.reader(islice(file, skipped, None), strict=True, skipinitialspace=True, **dialect)
    number = skipped
    try:
        for number, values in enumerate(reader, skipped + 1):
            if not any(map(str.strip, values)):
                continue
            if not names:
                names = list(map(column_name, values))
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise _invalid(f"{path.name} has two columns named '{twice}'")
            elif any(values[len(names) :]) or any(names[len(values) :]):
                raise _invalid(
                    f"{path.name}, row {number} has {len(values)} values under {len(names)} "
                    f"columns; put text that holds {dialect['delimiter']!r} in quotes, and no "
                    "title above the header"
                )
            else:
                yield f"row {number}", dict(zip(names, values, strict=False))
    except csv.Error as error:
        raise _invalid(
            f"{path.name}, row {number + 1}: a quote is out of place ({error})"
        ) from None


def _is_conll(path: Path) -> bool:
    if path.suffix.lower() not in (".txt", ".tsv"):
        return path.suffix.lower() in _CONLL
    with path.open(encoding="utf-8-sig") as file:
        lines = [line.strip() for line in islice(file, 50)]
    return any(lines) and all(
        _TAGGED_WORD.fullmatch(line) for line in lines if line and line[:2] != "# "
    )


def _conll(path: Path) -> Iterator[Row]:
    """A line holds a word first and its tag last, and an empty line ends a sentence."""
    with path.open(encoding="utf-8-sig") as file:
        for is_sentence, group in groupby(
            enumerate(file, 1), key=lambda entry: bool(entry[1].strip())
        ):
            lines = [(number, line.split()) for number, line in group]
            words = [
                (number, fields)
                for number, fields in lines
                if is_sentence and fields[0] != "-DOCSTART-"
                if fields[0] != "#" or _TAGGED_WORD.fullmatch(" ".join(fields))
            ]
            for number, _ in (entry for entry in words if len(entry[1]) < 2):
                raise _invalid(f"{path.name}, line {number} has a word and no tag")
            if words:
                firsts = [fields[0] for _, fields in words if fields[2:]]
                is_numbered = any(
                    firsts == [str(n + start) for n in range(len(words))] for start in (0, 1)
                )
                tokens, tags = (
                    [fields[at] for _, fields in words] for at in (int(is_numbered), -1)
                )
                yield f"line {words[0][0]}", {"tokens": tokens, "ner_tags": tags}


def _json(path: Path) -> Iterator[Row]:
    whole = document(path)
    if whole is None:
        yield from _json_lines(path)
        return
    items = whole.get("data", [whole]) if isinstance(whole, dict) else whole
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        if not isinstance(item, dict):
            raise _invalid(f"{path.name}, item {number} is no JSON object")
        if "paragraphs" not in item:
            yield f"item {number}", item
        for paragraph in item.get("paragraphs", []):  # as in SQuAD
            for question in paragraph.get("qas", []):
                row = {name: question.get(name) for name in ("question", "answers")}
                yield f"question {question.get('id')}", row | {"context": paragraph.get("context")}


def _json_lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else {}
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise _invalid(f"{path.name}, line {number} is no JSON object; write one a line")
            yield f"line {number}", row


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, buffer_size=2**20).iter_batches(batch_size=256)
        found = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(found, 1):
            yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise _invalid(f"cannot read {path.name}: {one_line(error)}") from error


def _invalid(problem: str) -> InvalidError:
    return InvalidError(problem, "data")
