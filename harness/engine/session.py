"""A whole run: describe, probe, plan, measure, and write what was measured."""

import shlex
import uuid
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from harness import __version__
from harness.build.exporter import Exporter
from harness.build.models import Described, describe_models
from harness.build.prepare import Prepared, prepare_column
from harness.build.work import ColumnWork, ResolvedTarget
from harness.digests import digest
from harness.engine.plan import Models, PlannedColumn, Survey, plan_columns, targets_in_use
from harness.engine.recorder import (
    MATRIX_FILE,
    JournalError,
    Recorder,
    Scrubber,
    check_usable,
    default_folder,
    earlier_records,
    headers_to_add,
)
from harness.errors import BadInputError
from harness.executors.local import Executor, LocalExecutor
from harness.matrix.matrix import Matrix
from harness.matrix.saving import as_data, as_yaml
from harness.matrix.settings import Settings
from harness.report.folder import write_summary
from harness.results.cells import Results
from harness.results.profiles.records import Profile
from harness.results.profiles.summary import summarise_any
from harness.results.records import (
    Failure,
    Gate,
    Header,
    MachineRecord,
    Record,
    Stopped,
    StoredSettings,
    Trial,
    Workload,
)
from harness.system.cache import Cache
from harness.system.processes import signals
from harness.system.progress import Progress


@dataclass(frozen=True)
class FinishedRun:
    summary: Results | Profile
    folder: Path | None  # None where no disk had room
    interrupted: bool = False
    problem: str | None = None  # why the results are not all where they were to go


def run_matrix(
    matrix: Matrix,
    out: Path | None,
    progress: Progress,
    *,
    profiled: bool = False,
    resume: bool = False,
    machine_name: str | None = None,
    hourly_cost: float | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    command: str | None = None,
    gate: Gate | None = None,
) -> FinishedRun:
    """Measure a matrix or, if `profiled`, profile it. Ctrl-C ends it with the results so far.

    `command` names one that measures in its own way, and whose folder no other may resume.
    """
    if profiled:  # one trial, whose first run never counts, even where the grid would count it
        runs = max(matrix.settings.runs, matrix.settings.average_last + 1)
        matrix = replace(matrix, settings=matrix.settings.replace(runs=runs, trials=1))
    if resume and out is None:
        raise BadInputError("--resume needs the --out folder of the run to finish")
    name = Path(matrix.document.name).stem + "_profile" * profiled
    check_usable(out or default_folder(name), resume)
    cache = Cache(progress)
    exporter = Exporter(cache, progress, matrix.settings.timeout)
    executor = executor or _executor(cache, progress, machine_name, hourly_cost, scheduler)

    with signals.handled(), executor.opened(), closing(exporter):
        executor.expect(targets_in_use(matrix, {}))
        exporter.share()  # until the first column is prepared
        models = describe_models(matrix, exporter)
        surveys = executor.survey(targets_in_use(matrix, models))
        grids = [
            (survey, plan_columns(matrix, models, survey.probed, profiled)) for survey in surveys
        ]

        folder = out or default_folder(name)
        check_usable(folder, resume)  # again: another command may have taken it while we waited
        fingerprint = _fingerprint(matrix, models, surveys, fleet=bool(scheduler))
        fingerprint |= {"the command": command} if command else {}
        header = _header(matrix, folder, fingerprint, "profile" if profiled else "run")
        header = header.replace(gate=gate)
        earlier = earlier_records(folder, header)
        recorder = Recorder(folder, earlier, Scrubber.of(matrix, cache.root))
        interrupted, trouble = False, None
        try:
            machines = [MachineRecord(machine=survey.machine) for survey in surveys]
            recorder.add(
                *headers_to_add(earlier, header), *(m for m in machines if m not in earlier)
            )
            with suppress(OSError):  # the journal holds it too
                (folder / MATRIX_FILE).write_text(header.matrix, encoding="utf-8")
            executor.measure(grids, RunContext(exporter, recorder, matrix.settings, profiled))
            signals.ending()
        except KeyboardInterrupt:
            interrupted = True
        except JournalError as error:
            signals.ending()
            trouble = str(error)
        progress.position = ""
        progress.stage("writing the results")
        return _conclude(recorder, folder, cache, interrupted, trouble)


def _executor(
    cache: Cache, progress: Progress, name: str | None, cost: float | None, scheduler: str | None
) -> Executor:
    if scheduler is None:
        return LocalExecutor(cache, progress, name, cost)
    if name:
        raise BadInputError("--machine-name: in a fleet, set HARNESS_MACHINE_NAME on each worker")
    if cost:
        raise BadInputError("--hourly-cost: in a fleet, set HARNESS_HOURLY_COST on each worker")
    from harness.executors.fleet.executor import FleetExecutor  # Dask is an extra

    return FleetExecutor(scheduler, progress)


def _conclude(
    recorder: Recorder, folder: Path, cache: Cache, interrupted: bool, trouble: str | None
) -> FinishedRun:
    summary = summarise_any(recorder.records)
    if trouble:
        rescued = recorder.rescue(cache.root)
        where = f"the journal so far is in {rescued}" if rescued else "the grid so far is above"
        return FinishedRun(
            summary, rescued, interrupted, f"cannot write to {folder}: {trouble}; {where}"
        )
    try:
        write_summary(summary, folder)
    except OSError as error:
        problem = (
            f"cannot write to {folder}: {error.strerror}; its journal is whole, "
            "and `harness report` writes the rest from it"
        )
        return FinishedRun(summary, folder, interrupted, problem)
    return FinishedRun(summary, folder, interrupted)


def _header(
    matrix: Matrix, folder: Path, fingerprint: dict[str, str], task: Literal["run", "profile"]
) -> Header:
    only = [word for pattern in matrix.only for word in ("--only", pattern)]
    return Header(
        harness=__version__,
        run=uuid.uuid4().hex[:16],
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=shlex.join(["harness", task, MATRIX_FILE, *only]),
        matrix=as_yaml(matrix, folder),
        settings=StoredSettings.model_validate(matrix.settings),
        task=task,
        fingerprint={"the command": task, **fingerprint},
    )


def _fingerprint(
    matrix: Matrix, models: Models, surveys: list[Survey], fleet: bool
) -> dict[str, str]:
    """What `--resume` requires to be unchanged, under the names that its refusal uses."""
    # Usable memory shifts with each boot. A fleet's machines come and go, but their kinds stay.
    passing = {"memory_bytes", "hourly_cost", *(["id", "name"] if fleet else [])}
    machines = {digest(survey.machine.model_dump(exclude=passing)) for survey in surveys}
    versions = defaultdict(set)
    for probed in (each for survey in surveys for each in survey.probed):
        versions[f"the runtime version of {probed.asked}"].add(probed.info.version or "")
    return {
        "the matrix": digest([as_data(matrix, lambda path: path.name), matrix.only]),
        "the machine": digest(sorted(machines)),
        "the version of harness": __version__,
        **{
            f"the model {label}": model.identity
            for label, model in models.items()
            if isinstance(model, Described)
        },
        **{name: ", ".join(sorted(found)) for name, found in versions.items()},
    }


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
            (column.stopped(machine, label, Failure.of(error)), error.log)
            for label, error in prepared.stopped.items()
        )
        if not prepared.workload:
            return None
        workload: Workload = prepared.workload.replace(machine=machine)
        if workload not in self.recorder.records:
            self.recorder.add(workload)
        trials = [record for record in earlier if isinstance(record, Trial)]
        if self.settings.trials == "auto":  # only a new trial lifts a failure, so one must be due
            last = {record.target: record for record in earlier}
            again = {t.target: t for t in trials if isinstance(last[t.target], Stopped)}
            trials = [trial for trial in trials if again.get(trial.target) is not trial]
        return prepared.work, trials
