"""The orchestrator's side of measuring a column: exports go out, and records come in."""

from dataclasses import dataclass

from harness.matrix.settings import Settings
from harness.orchestrator.plan import PlannedColumn
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.prepare import Prepared, prepare_column
from harness.orchestrator.recording.recorder import Recorder
from harness.orchestrator.work import ColumnWork, ResolvedTarget
from harness.results.records import Record, Stopped, Trial, Workload


@dataclass(frozen=True)
class RunContext:
    """What an executor needs of its run."""

    exporter: Exporter
    recorder: Recorder
    settings: Settings
    profiled: bool
    input_seed: int | None = None  # of random inputs, where it is not the settings' seed

    def lay_out(self, columns: list[PlannedColumn], machine: str) -> None:
        """Put these columns in a machine's grid, with the cells that are known not to run."""
        records = list(self.recorder.records)
        again = {r.key for r in records if isinstance(r, Stopped) and not r.failure.is_final}
        known = {(type(r), r.key) for r in records if hasattr(r, "key") and r.key not in again}
        outcomes: list[tuple[Record, str]] = []
        for column in columns:
            outcomes += [(planned, "") for planned in column.planned(machine)]
            outcomes += [
                (column.stopped(machine, cell.target.label, cell.failure), cell.log)
                for cell in column.cells
                if cell.failure
            ]
        self.recorder.add_with_logs(
            each for each in outcomes if (type(each[0]), getattr(each[0], "key", None)) not in known
        )

    def export(self, column: PlannedColumn, targets: list[ResolvedTarget]) -> Prepared:
        """Make the column's files, or find them in the cache. Nothing is recorded."""
        assert column.described
        with self.exporter.sharing():
            return prepare_column(
                self.exporter, self.settings, column.described, column.batch_size, targets,
                checked=not self.profiled, profiled=self.profiled, input_seed=self.input_seed,
            )  # fmt: skip

    def prepare(self, column: PlannedColumn, machine: str) -> tuple[ColumnWork, list[Trial]] | None:
        """The work that is left in a column, and the trials that it has already."""
        place = (machine, column.model, column.batch_size)
        earlier = [
            record
            for record in self.recorder.records
            if isinstance(record, Trial | Stopped) and record.key[:3] == place
        ]
        ended = {r.target for r in earlier if isinstance(r, Stopped) and r.failure.is_final}
        targets = [each for each in column.runnable if each.target.label not in ended]
        if not targets or not column.described:
            return None
        prepared = self.export(column, targets)
        self.recorder.add_with_logs(
            (column.stopped(machine, label, error.failure), error.log)
            for label, error in prepared.stopped.items()
        )
        if not prepared.workload:
            return None
        workload: Workload = prepared.workload.model_copy(update={"machine": machine})
        if workload not in self.recorder.records:
            self.recorder.add(workload)
        trials = [record for record in earlier if isinstance(record, Trial)]
        if self.settings.trials == "auto":  # only a new trial lifts a failure, so one must be due
            last = {record.target: record for record in earlier}
            again = {t.target: t for t in trials if isinstance(last[t.target], Stopped)}
            trials = [trial for trial in trials if again.get(trial.target) is not trial]
        return prepared.work, trials
