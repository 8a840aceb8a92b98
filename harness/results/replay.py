"""Fold a journal's records into the state that they leave."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.errors import BadInputError
from harness.protocol.job import RuntimeSettings
from harness.results.records import (
    Failure,
    Header,
    Machine,
    MachineRecord,
    Planned,
    Record,
    Stopped,
    TargetInfo,
    Trial,
    Workload,
)

CellKey = tuple[str, str, int | None, str]
ColumnKey = tuple[str, str, int | None]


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
    machines: dict[str, Machine] = field(default_factory=dict)
    workloads: dict[ColumnKey, Workload] = field(default_factory=dict)
    cells: dict[CellKey, CellState] = field(default_factory=dict)

    def apply(self, record: Record) -> None:
        match record:
            case MachineRecord():
                self.machines[record.machine.id] = record.machine
            case Workload():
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

        self.machines[new] = self.machines.pop(old).model_copy(update={"id": new})
        self.cells = {moved(key): cell for key, cell in self.cells.items()}
        self.workloads = {
            moved(key): each.model_copy(update={"machine": moved(key)[0]})
            for key, each in self.workloads.items()
        }

    def drop_reassigned(self) -> None:
        """In a fleet, a cell that one machine never reached may have gone to its twin."""
        if len(self.machines) < 2:
            return
        stacks: dict[str, set[object]] = {}
        for (machine, _, _, target), cell in self.cells.items():
            stacks.setdefault(machine, set()).add(
                (target, cell.spec.version, cell.spec.device_name)
            )
        kinds = {id_: (self.machines[id_].kind, frozenset(own)) for id_, own in stacks.items()}
        twins: dict[object, list[CellKey]] = {}
        for key in self.cells:
            twins.setdefault((kinds[key[0]], key[1:]), []).append(key)
        for keys in twins.values():
            kept = [key for key in keys if self.cells[key].reached] or keys[-1:]
            for key in set(keys).difference(kept):
                del self.cells[key]


def replay(records: Iterable[Record]) -> list[RunState]:
    """Each run's state. A record belongs to the last header before it."""
    runs: dict[str, RunState] = {}
    current = None
    for record in records:
        if isinstance(record, Header):
            current = runs.setdefault(record.run, RunState(record))
            current.header = record
        elif current is None:
            raise BadInputError("the journal is damaged: it does not start with a header")
        else:
            current.apply(record)
    for run in runs.values():
        if any(key[0] not in run.machines for key in run.cells):
            raise BadInputError("the journal is damaged: a cell's machine is not on record")
        run.drop_reassigned()
    return list(runs.values())
