"""Put each record in the journal as it arrives, and its log in `logs/`."""

import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.orchestrator.recording.privacy import Scrubber
from harness.results.journal import NAME, Journal, file_stem, read
from harness.results.records import CellRecord, Header, Record, Stopped, Trial


class JournalError(Exception):
    """The results folder takes no more. The records are still in memory."""


class Recorder:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, earlier: list[Record], scrubber: Scrubber) -> None:
        self.records = list(earlier)
        self.folder, self._scrubber = folder, scrubber
        self._lock = threading.Lock()

    @property
    def header(self) -> Header:
        return next(record for record in reversed(self.records) if isinstance(record, Header))

    def beneath(self, name: str) -> "Recorder":
        """Of another journal, in a folder inside this one's."""
        folder = self.folder / name
        begun = (folder / NAME).exists() and b"\n" in (folder / NAME).read_bytes()
        return Recorder(folder, read(folder) if begun else [], self._scrubber)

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
        if isinstance(record, Header):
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
            return record.model_copy(update={"log": name})
        return record.model_copy(
            update={"failure": record.failure.model_copy(update={"log": name})}
        )
