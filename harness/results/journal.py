"""Read and write the journal, the append-only JSON Lines file that all results come from.

A line counts once its newline is on disk, so a crash can lose only the last line.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from harness.digests import digest
from harness.errors import BadInputError
from harness.protocol.job import RuntimeSettings
from harness.results.records import (
    FORMAT_WITH_SEARCHES,
    CellKey,
    Failure,
    Header,
    Machine,
    MachineRecord,
    Planned,
    Record,
    Search,
    SearchRecord,
    Stopped,
    TargetInfo,
    Trial,
    WorkloadRecord,
)

NAME = "journal.jsonl"

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)
ColumnKey = tuple[str, str, int | None]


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
    """Read the records of a results folder, ignoring an incomplete last line."""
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
    """Say whether `harness profile` wrote this journal, whose trials must not be ranked."""
    return any(isinstance(first, Header) and first.task == "profile" for first in records[:1])


def is_results_folder(path: Path) -> bool:
    return (path / NAME).is_file()


def file_stem(*key: object) -> str:
    """Return a name for a cell's files that is readable, unique and cannot leave the folder."""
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
        newer = (version := json.loads(header)["format"]) > FORMAT_WITH_SEARCHES
    except (ValueError, KeyError, TypeError, RecursionError):
        return  # damage is reported with the other lines'
    if newer:
        raise BadInputError(
            f"{path} has the newer format {version}, and this release reads up to "
            f"{FORMAT_WITH_SEARCHES}; upgrade the harness"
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


@dataclass
class CellState:
    spec: TargetInfo
    settings: RuntimeSettings | None = None
    trials: dict[str, Trial] = field(default_factory=dict)  # by id
    failure: Failure | None = None

    @property
    def measured(self) -> bool:
        return bool(self.trials) and self.failure is None

    @property
    def reached(self) -> bool:
        return self.failure.status != "skipped" if self.failure else bool(self.trials)


@dataclass
class RunState:
    header: Header
    matrix: str = ""  # YAML that repeats the run
    searches: dict[tuple[str, str], Search] = field(default_factory=dict)  # by machine and model
    machines: dict[str, Machine] = field(default_factory=dict)
    workloads: dict[ColumnKey, WorkloadRecord] = field(default_factory=dict)
    cells: dict[CellKey, CellState] = field(default_factory=dict)

    def apply(self, record: Record) -> None:
        match record:
            case Header():
                self.header, self.matrix = (
                    record,
                    record.matrix if record.searches or not self.searches else self.matrix,
                )
                self.searches |= {(s.machine, s.model): s for s in record.searches}
            case SearchRecord():
                self.matrix = record.matrix
                self.searches[record.search.machine, record.search.model] = record.search
            case MachineRecord():
                self.machines[record.machine.id] = record.machine
            case WorkloadRecord():
                self.workloads[record.machine, record.model, record.batch_size] = record
            case Planned():
                cell = self.cells.setdefault(record.key, CellState(record.spec))
                cell.spec, cell.settings = record.spec, record.settings
            case Stopped():
                self._cell(record).failure = record.failure
            case Trial():
                cell = self._cell(record)
                cell.trials[record.id] = record
                cell.failure = None  # a resumed run tried again

    def _cell(self, record: Trial | Stopped) -> CellState:
        if record.key not in self.cells:
            raise BadInputError(
                f"the journal is damaged: {record.model} on {record.target} was never planned"
            )
        return self.cells[record.key]

    def rename(self, old: str, new: str) -> None:
        """Give a machine another id."""

        def moved(key: Any) -> Any:
            return (new, *key[1:]) if key[0] == old else key

        self.machines[new] = self.machines.pop(old).replace(id=new)
        self.cells = {CellKey(*moved(key)): cell for key, cell in self.cells.items()}
        self.workloads = {
            moved(key): workload.replace(machine=moved(key)[0])
            for key, workload in self.workloads.items()
        }

    def drop_reassigned(self) -> None:
        """Drop the cells that a machine never reached and an identical machine took over."""
        if len(self.machines) < 2:
            return
        stacks: dict[str, set[object]] = {}
        for (machine, _, _, target), cell in self.cells.items():
            stacks.setdefault(machine, set()).add(
                (target, cell.spec.version, cell.spec.device_name)
            )
        kinds = {id_: (self.machines[id_].kind, frozenset(stack)) for id_, stack in stacks.items()}
        twins: dict[object, list[CellKey]] = {}
        for key in self.cells:
            twins.setdefault((kinds[key[0]], key[1:]), []).append(key)
        for keys in twins.values():
            kept = [key for key in keys if self.cells[key].reached] or keys[-1:]
            for key in set(keys).difference(kept):
                del self.cells[key]


def replay(records: Iterable[Record]) -> list[RunState]:
    """Rebuild each run's state. A record belongs to the last header before it."""
    runs: dict[str, RunState] = {}
    current = None
    for record in records:
        if isinstance(record, Header):
            current = runs.setdefault(record.run, RunState(record))
        if current is None:
            raise BadInputError("the journal is damaged: it does not start with a header")
        current.apply(record)
    for run in runs.values():
        if any(key[0] not in run.machines for key in run.cells):
            raise BadInputError("the journal is damaged: a cell's machine is not on record")
        run.drop_reassigned()
    return list(runs.values())
