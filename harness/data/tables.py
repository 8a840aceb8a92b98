"""Stream the rows of a table: CSV, TSV, JSON Lines or Parquet."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from harness.matrix import limits
from harness.protocol.failures import InvalidError, one_line

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
Row = tuple[str, dict[str, Any]]  # where it stands, and its values by column

_DELIMITERS = ",;\t"
_LONGEST_FIELD = 2**24


def rows(path: Path) -> Iterator[Row]:
    """Without the empty ones. Column names are in lower case."""
    if path.stat().st_size > limits.TABLE_BYTES:
        raise _invalid(f"{path.name} is over the limit of {limits.TABLE_BYTES >> 30} GiB")
    suffix = path.suffix.lower()
    read = _parquet if suffix == ".parquet" else _json_lines if "json" in suffix else _delimited
    try:
        for place, row in read(path):
            if any(value is not None and value != "" for value in row.values()):
                yield f"{path.name}, {place}", {column_name(key): row[key] for key in row}
    except UnicodeDecodeError:
        raise _invalid(f"{path.name} is not UTF-8 text; save it as CSV UTF-8") from None


def column_name(text: str) -> str:
    return text.strip().lower()


def _delimited(path: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = next((line for line in file if line.strip()), "")
        if "\0" in header:
            raise _invalid(f"{path.name} is not UTF-8 text; save it as CSV UTF-8")
        usual = "\t" if path.suffix.lower() in (".tsv", ".tab", ".txt") else ","
        delimiter = max(
            usual + _DELIMITERS, key=lambda d: len(next(csv.reader([header], delimiter=d)))
        )
        try:
            sum(1 for _ in _records(file, path, delimiter, csv.QUOTE_MINIMAL))
            quoting: Any = csv.QUOTE_MINIMAL
        except InvalidError:
            if delimiter != "\t":
                raise
            quoting = csv.QUOTE_NONE  # most programs write a TSV's quotes as they are
        yield from _records(file, path, delimiter, quoting)


def _records(file: TextIO, path: Path, delimiter: str, quoting: Any) -> Iterator[Row]:
    file.seek(0)
    reader = csv.reader(
        file, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    names: list[str] = []
    number = 0
    try:
        for number, values in enumerate(reader, 1):
            if not any(map(str.strip, values)) or (not names and values[0].startswith("sep=")):
                continue
            if not names:
                names = list(map(column_name, values))
                if twice := next((name for name in names if name and names.count(name) > 1), None):
                    raise _invalid(f"{path.name} has two columns named '{twice}'")
            elif any(values[len(names) :]) or any(names[len(values) :]):
                raise _invalid(
                    f"{path.name}, row {number} has {len(values)} values under {len(names)} "
                    f"columns; put text that holds {delimiter!r} in quotes"
                )
            else:
                yield f"row {number}", dict(zip(names, values, strict=False))
    except csv.Error as error:
        raise _invalid(
            f"{path.name}, row {number + 1}: a quote is out of place ({error})"
        ) from None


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
