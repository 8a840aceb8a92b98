"""The results folder: claiming it, and deciding whether what is in it may be resumed."""

import itertools
import tempfile
from datetime import datetime
from pathlib import Path

from harness.errors import BadInputError
from harness.results import journal
from harness.results.records import Header, Record

MATRIX_FILE = "matrix.yaml"


def default_folder(name: str) -> Path:
    stem = f"{datetime.now():%Y-%m-%d_%H%M%S}_{name}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for each in names if not (folder := Path("results", each)).exists())


def check_usable(folder: Path, resume: bool = False) -> None:
    """Changes nothing."""
    try:
        if folder.exists() and not folder.is_dir():
            raise BadInputError(f"{folder}: is a file; --out takes a new or empty folder")
        has_journal = (folder / journal.NAME).exists()
        if folder.exists() and any(folder.iterdir()) and not (resume and has_journal):
            hint = ", or pass --resume to finish that run" if has_journal else ""
            raise BadInputError(f"{folder}: is not empty; give --out a new folder{hint}")
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise BadInputError(f"{folder}: cannot write results there: {error.strerror}") from None


def earlier_records(folder: Path, header: Header) -> list[Record]:
    """What an interrupted run left, provided that it measured the same things."""
    file = folder / journal.NAME
    if not file.exists() or not _has_a_whole_line(file):
        return []
    records = journal.read(folder)
    # What could not be read or probed then was not measured either, so it may appear now.
    before = _last_header(records).fingerprint
    changed = [name for name, was in before.items() if was and was != header.fingerprint.get(name)]
    if changed:
        raise BadInputError(
            f"{folder}: cannot resume, because {' and '.join(changed)} changed; "
            "give --out a new folder"
        )
    return records


def headers_to_add(earlier: list[Record], header: Header) -> list[Header]:
    """A resumed run keeps its header, and repeats it only to hold more things unchanged."""
    if not earlier:
        return [header]
    last = _last_header(earlier)
    same = last.fingerprint == header.fingerprint
    return [] if same else [last.model_copy(update={"fingerprint": header.fingerprint})]


def _last_header(records: list[Record]) -> Header:
    return next(record for record in reversed(records) if isinstance(record, Header))


def _has_a_whole_line(file: Path) -> bool:
    with file.open("rb") as lines:
        return lines.readline().endswith(b"\n")
