"""Claim or resume the results folder, and record into it without private paths or names."""

import itertools
import re
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from harness.errors import BadInputError, option
from harness.matrix.matrix import Matrix
from harness.matrix.saving import as_data
from harness.results.journal import NAME, Journal, file_stem, is_results_folder, read
from harness.results.records import (
    CellRecord,
    Header,
    Machine,
    MachineRecord,
    Planned,
    Record,
    SearchRecord,
    Stopped,
    StoredSettings,
    Trial,
)

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_FOLDERS = re.compile(r"(?<![\w.:/\\-])(?:[A-Za-z]:[\\/]+|/)(?:[^\s/\\'\"]+[/\\]+)+")
MATRIX_FILE = "matrix.yaml"
_SWEEPING = "the command", "the version of harness"  # with these, the rest changes too


class Scrubber:
    def __init__(self, folders: Iterable[Path] = ()) -> None:
        usual = [Path.home(), Path.cwd(), Path(sys.prefix), Path(tempfile.gettempdir())]
        # Known by name, since a path with spaces in it cannot be told from the words around it.
        known = {str(folder) for folder in (*folders, *usual) if len(folder.parts) > 1}
        choices = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
        self._known = re.compile(rf"(?<![\w.])(?:{choices})(?![\w-])")

    @classmethod
    def of(cls, matrix: Matrix, cache: Path) -> Self:
        folders = [matrix.folder, cache]

        def collect(path: Path) -> str:
            folders.append(path.parent)
            return path.name

        as_data(matrix, collect)
        return cls(folders)

    def text(self, text: str) -> str:
        text = _TOKEN.sub("hf_...", _CREDENTIALS.sub("", text))
        return _FOLDERS.sub(_shortened, self._known.sub("...", text))

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


class JournalError(Exception):
    """The results folder cannot be written to. The records are still in memory."""


class Recorder:
    """Writes records to the journal. It is safe to call from several threads."""

    def __init__(self, folder: Path, earlier: list[Record], scrubber: Scrubber) -> None:
        self.records = list(earlier)
        self.folder, self._scrubber = folder, scrubber
        self._lock = threading.Lock()

    @classmethod
    def resuming(cls, folder: Path, header: Header, scrubber: Scrubber) -> Self:
        """Continue an interrupted run's journal, provided that it measured the same things."""
        recorder = cls(folder, _whole_records(folder), scrubber)
        # What could not be read or probed then was not measured either, so it may appear now.
        before = recorder.header.fingerprint if recorder.records else {}
        changed = [n for n, was in before.items() if was and was != header.fingerprint.get(n)]
        if changed := [name for name in changed if name in _SWEEPING] or changed:
            raise BadInputError(
                f"{folder}: cannot resume, because {' and '.join(changed)} changed; "
                f"give {option('out')} a new folder"
            )
        return recorder

    @property
    def header(self) -> Header:
        return next(record for record in reversed(self.records) if isinstance(record, Header))

    def begin(self, header: Header, machines: list[Machine]) -> None:
        """Record the header and machines. A resumed run repeats its header only if it changed."""
        renewed = {"fingerprint": header.fingerprint, "tuning": header.tuning}
        first = self.header.replace(**renewed) if self.records else header
        records: list[Record] = [first, *(MachineRecord(machine=machine) for machine in machines)]
        self.add(*(record for record in records if record not in self.records))
        self.save_matrix(header.matrix)

    def save_matrix(self, text: str) -> None:
        with suppress(OSError):  # the journal holds it too
            (self.folder / MATRIX_FILE).write_text(text, encoding="utf-8")

    def beneath(self, name: str, settings: StoredSettings) -> "Recorder":
        """Return the recorder of another journal, in a folder inside this one's."""
        folder = self.folder / name
        recorder = Recorder(folder, _whole_records(folder), self._scrubber)
        if not recorder.records:
            recorder.add(self.header.replace(run=f"{self.header.run}-{name}", settings=settings))
        machines = [record for record in self.records if isinstance(record, MachineRecord)]
        recorder.add(*(record for record in machines if record not in recorder.records))
        return recorder

    def of_cells(self) -> list[Planned | Trial | Stopped]:
        return [
            record for record in self.records[:] if isinstance(record, Planned | Trial | Stopped)
        ]

    def add(self, *records: Record) -> None:
        self.add_with_logs((record, "") for record in records)

    def add_with_logs(self, outcomes: Iterable[tuple[Record, str]]) -> None:
        records = [self._filed(self._scrubbed(record), log) for record, log in outcomes]
        with self._lock:
            self.records += records
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with Journal(self.folder) as journal:
                    journal.append(*records)
            except OSError as error:
                raise JournalError(error.strerror) from error

    def rescue(self, elsewhere: Path) -> Path | None:
        """Write the whole journal to another disk, if one has room."""
        for parent in (None, elsewhere):
            with suppress(OSError):
                folder = Path(tempfile.mkdtemp(prefix="harness-results-", dir=parent))
                with Journal(folder) as journal:
                    journal.append(*self.records)
                return folder
        return None

    def _scrubbed(self, record: Record) -> Record:
        if isinstance(record, Header | SearchRecord):
            return record
        data = record.model_dump()
        names = {key: data[key] for key in CellRecord.model_fields if key in data}
        if recording := data.pop("recording", None):  # its nodes' names only look like paths
            names["recording"] = recording | {"notes": self._scrubber.data(recording["notes"])}
        return type(record).model_validate(self._scrubber.data(data) | names)

    def _filed(self, record: Record, log: str) -> Record:
        if not log.strip() or not isinstance(record, Trial | Stopped):
            return record
        ending = f"round{record.round + 1}" if isinstance(record, Trial) else record.failure.status
        name = f"logs/{file_stem(*record.key)}-{ending}.log"
        try:
            (self.folder / "logs").mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(self._scrubber.text(log), encoding="utf-8")
        except OSError:
            return record  # the record matters more than its log
        if isinstance(record, Trial):
            return record.replace(log=name)
        return record.replace(failure=record.failure.replace(log=name))


def _shortened(found: re.Match[str]) -> str:
    """Shorten a path, but keep an ONNX node name such as /encoder/layer.0/Reshape."""
    is_path = not found[0].startswith("/") or Path("/", found[0].split("/")[1][:255]).is_dir()
    return ".../" if is_path else found[0]


def default_folder(name: str) -> Path:
    stem = f"{datetime.now():%Y-%m-%d_%H%M%S}_{name}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("results", name)).exists())


def check_usable(folder: Path, resume: bool = False) -> None:
    """Raise BadInputError unless results can be written to the folder, which is not changed."""
    try:
        if folder.exists() and not folder.is_dir():
            raise BadInputError(f"{folder}: is a file; {option('out')} takes a new or empty folder")
        has_journal = is_results_folder(folder)
        if folder.exists() and any(folder.iterdir()) and not (resume and has_journal):
            hint = f", or pass {option('resume')} to finish that run" if has_journal else ""
            raise BadInputError(f"{folder}: is not empty; give {option('out')} a new folder{hint}")
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise BadInputError(f"{folder}: cannot write results there: {error.strerror}") from None


def header_of(folder: Path | None) -> Header | None:
    """Return the latest header of a folder's journal, if it has one."""
    records = _whole_records(folder) if folder and folder.is_dir() else []
    return next((record for record in reversed(records) if isinstance(record, Header)), None)


def _whole_records(folder: Path) -> list[Record]:
    """Read a folder's journal, unless it lacks even one whole line."""
    with suppress(FileNotFoundError), (folder / NAME).open("rb") as lines:
        if lines.readline().endswith(b"\n"):
            return read(folder)
    return []
