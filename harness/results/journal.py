"""The journal: append-only JSON Lines, and the only stored truth.

A line counts once its newline is on disk, so a crash can cost the last line and no other.
"""

import json
import os
import re
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from harness.digests import digest
from harness.errors import BadInputError
from harness.results.records import FORMAT, Header, Record

NAME = "journal.jsonl"

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


class Journal:
    """Appends to a folder's journal, creating it if need be."""

    def __init__(self, folder: Path) -> None:
        self.path = Path(folder) / NAME

    def __enter__(self) -> Self:
        self._file = self.path.open("a+b", buffering=0)
        self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - 1))
        if self._file.read(1) != b"\n":
            self._file.seek(0)
            self._file.truncate(self._file.readall().rfind(b"\n") + 1)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, *records: Record) -> None:
        """Store all of the records, or none of them."""
        data = memoryview(b"".join(map(_line, records)))
        size = self._file.seek(0, os.SEEK_END)
        try:
            while data:  # a disk that is filling up takes a part, and raises on the next call
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except BaseException:
            self._file.truncate(size)
            raise


def read(folder: Path) -> list[Record]:
    """The records of a results folder. A torn last line is passed over."""
    path = Path(folder)
    path = path if path.name == NAME and path.is_file() else path / NAME
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except (FileNotFoundError, NotADirectoryError):
        raise BadInputError(
            f"{folder} holds no results: it has no {NAME}; give the folder that `harness run` wrote"
        ) from None
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if not lines:
        raise BadInputError(f"{folder} holds no results: its {NAME} is empty")
    _refuse_newer_format(path, lines[0])
    records = [_parse(path, number, line) for number, line in enumerate(lines, 1)]
    if not isinstance(records[0], Header):
        raise BadInputError(f"{path}, line 1 is damaged: it is not the journal's header")
    return records


def is_profile(records: list[Record]) -> bool:
    """Whether `harness profile` wrote this journal. Its trials are not results to rank."""
    return any(isinstance(first, Header) and first.task == "profile" for first in records[:1])


def file_stem(*key: object) -> str:
    """A name for a cell's files that is readable, distinct, and cannot leave the folder."""
    readable = re.sub(r"[^\w-]+", "_", "-".join(map(str, key[-3:])), flags=re.ASCII)
    return f"{readable[:100]}-{digest(key)[:6]}"


def _line(record: Record) -> bytes:
    try:
        text = record.model_dump_json()
    except ValueError:  # the surrogates that stand for an undecodable file name are not UTF-8
        text = json.dumps(record.model_dump(), ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"


def _refuse_newer_format(path: Path, header: bytes) -> None:
    try:
        newer = (version := json.loads(header)["format"]) > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        return  # damage is reported with the other lines'
    if newer:
        raise BadInputError(
            f"{path} has the newer format {version}, and this release reads format {FORMAT}; "
            "upgrade the harness"
        )


def _parse(path: Path, number: int, line: bytes) -> Record:
    try:
        return _RECORD.validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        problem = f"{where}: {first['msg']}" if where else "it is not a JSON record"
        raise BadInputError(
            f"{path}, line {number} is damaged ({problem}); restore the file, or delete that line"
        ) from None
