"""Read a matrix's models and probe its machines, then prepare cells and race them.

Every command that measures uses a session, and so gets its journal, retries and Ctrl-C handling.
"""

import math
import shlex
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Protocol

from harness import __version__
from harness.build.cells import PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import Described, Models, describe_models
from harness.build.prepare import prepare_column
from harness.digests import digest
from harness.engine.plan import PlannedColumn, check_options, plan_columns, targets_in_use
from harness.engine.probe import Survey
from harness.engine.race import AfterRound, Race
from harness.engine.recorder import (
    MATRIX_FILE,
    JournalError,
    Recorder,
    Scrubber,
    check_usable,
    default_folder,
)
from harness.engine.rounds import Emit
from harness.errors import BadInputError, option
from harness.matrix.matrix import Matrix
from harness.matrix.saving import as_data, as_yaml
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.report.folder import write_summary
from harness.results.cells import Results
from harness.results.profiles.records import Profile
from harness.results.profiles.summary import summarise_any
from harness.results.records import (
    FORMAT,
    FORMAT_WITH_SEARCHES,
    Failure,
    Gate,
    Header,
    Planned,
    Stopped,
    StoredSettings,
    Trial,
    Tuning,
)
from harness.stats.stopping import StoppingRule
from harness.system.cache import Cache
from harness.system.processes import deadline, signals
from harness.system.progress import Progress

Command = Literal["run", "profile", "compare", "tune"]


class Executor(Protocol):
    """Gives a session the machines that it measures on."""

    cache: Cache
    progress: Progress
    fixed_machines: bool  # a resumed run needs the same machines, not just the same kinds

    def opened(self) -> AbstractContextManager[None]:
        """Return a context that the session holds from its start to its end."""

    def expect(self, targets: list[Target]) -> None:
        """Take advance notice of the targets to be probed once the models have been read."""

    def survey(self, targets: list[Target]) -> list[Survey]:
        """Probe the targets on every machine."""

    def building(self) -> AbstractContextManager[object]:
        """Return a context to hold during exports, which would disturb a local measurement."""

    def race(self, race: Race, emit: Emit, after_round: AfterRound | None) -> None:
        """Race on the machine that the columns name."""

    def on_each_kind(self, surveys: list[Survey], work: Callable[[Survey], None]) -> None:
        """Do the work for one machine of each kind, at the same time."""

    def measure_all(self, session: "Session") -> None:
        """Measure every column on each kind of machine, shared among identical machines."""


@dataclass(frozen=True)
class Session:
    matrix: Matrix
    models: Models
    surveys: list[Survey]
    executor: Executor
    exporter: Exporter
    recorder: Recorder
    settings: Settings
    input_seed: int | None = None  # overrides the settings' seed for inputs

    @property
    def progress(self) -> Progress:
        return self.executor.progress

    @property
    def rule(self) -> StoppingRule:
        """Return the stopping rule that the matrix asks for."""
        return StoppingRule(self.settings.trials, self.settings.budget, self.settings.close_enough)

    def columns(self, survey: Survey) -> list[PlannedColumn]:
        return plan_columns(self.matrix, self.models, survey)

    def lay_out(self, columns: list[PlannedColumn]) -> None:
        """Put these columns in the grid, with the failures that are known already."""
        records = self.recorder.of_cells()
        retried = {r.key for r in records if isinstance(r, Stopped) and not r.failure.is_final}
        known = {(type(record), record.key) for record in records if record.key not in retried}
        cells = [cell for column in columns for cell in column.cells]
        outcomes: list[tuple[Planned | Stopped, str]] = [(cell.record(), "") for cell in cells]
        outcomes += [(Stopped.of(c.key, c.failure), c.log) for c in cells if c.failure]
        self.recorder.add_with_logs(
            (record, log) for record, log in outcomes if (type(record), record.key) not in known
        )

    def prepare(self, column: PlannedColumn, checked: bool = True) -> PreparedColumn | None:
        """Make the files of the cells that are left, and record why any cannot be made."""
        stops = (record for record in self.recorder.of_cells() if isinstance(record, Stopped))
        ended = {stop.key for stop in stops if stop.failure.is_final}
        cells = [cell for cell in column.runnable if cell.key not in ended]
        if not (cells and column.described):
            return None
        with self.executor.building(), self.exporter.sharing():
            prepared, errors = prepare_column(
                self.exporter, self.settings, column.described, cells, checked, self.input_seed
            )
        self.recorder.add_with_logs(
            (Stopped.of(key, Failure.of(error)), error.log) for key, error in errors.items()
        )
        return prepared if prepared.cells else None

    def race(self, race: Race, after_round: AfterRound | None = None) -> None:
        for column in race.columns:
            if column.record and column.record not in self.recorder.records:
                self.recorder.add(column.record)
        self.executor.race(race, self.recorder.add_with_logs, after_round)

    def race_of(self, column: PreparedColumn) -> Race:
        """Return the usual race of a column, which goes on from the trials that it has."""
        place = column.machine, column.model, column.batch_size
        earlier = [record for record in self.recorder.of_cells() if record.key.column == place]
        trials = [record for record in earlier if isinstance(record, Trial)]
        if self.settings.trials == "auto":  # drop a failed cell's last trial, so that it is retried
            last = {r.target: r for r in earlier if isinstance(r, Trial | Stopped)}
            to_repeat = {t.target: t for t in trials if isinstance(last[t.target], Stopped)}
            trials = [trial for trial in trials if to_repeat.get(trial.target) is not trial]
        return Race(column.title, [column], self.rule, trials)

    def beneath(self, name: str, settings: Settings, input_seed: int) -> "Session":
        """Return a session with other settings, whose journal is in a subfolder of this one's."""
        recorder = self.recorder.beneath(name, StoredSettings.model_validate(settings))
        return replace(self, recorder=recorder, settings=settings, input_seed=input_seed)


@dataclass(frozen=True)
class FinishedRun:
    summary: Results | Profile
    folder: Path | None  # None where no disk had room
    models: Models
    interrupted: bool = False
    problem: str | None = None  # why the results are not all where they were to go

    @property
    def results(self) -> Results:
        assert isinstance(self.summary, Results)
        return self.summary


def run_session(
    command: Command,
    work: Callable[[Session], None],
    matrix: Matrix,
    executor: Executor,
    out: Path | None,
    resume: bool = False,
    gate: Gate | None = None,
    seconds: float = math.inf,
    tuning: Tuning | None = None,
) -> FinishedRun:
    """Let a command work in a session, and write its results. Ctrl-C gives the results so far.

    No process is waited for once `seconds` have passed.
    """
    if resume and out is None:
        raise BadInputError(f"{option('resume')} needs the {option('out')} folder of the run")
    name = Path(matrix.document.name).stem + ("_profile" if command == "profile" else "")
    check_usable(out or default_folder(name), resume)
    exporter = Exporter(executor.cache, executor.progress, matrix.settings.timeout)

    with signals.handled(), executor.opened(), deadline.within(seconds), closing(exporter):
        executor.expect(targets_in_use(matrix, {}))
        exporter.share()  # until the first column is prepared
        models = describe_models(matrix, exporter)
        surveys = executor.survey(targets_in_use(matrix, models))
        for survey in surveys:
            check_options(matrix, survey.probed)

        folder = out or default_folder(name)
        check_usable(folder, resume)  # again: another command may have taken it while we waited
        fingerprint = _fingerprint(matrix, models, surveys, executor.fixed_machines)
        header = _header(command, matrix, folder, fingerprint).replace(gate=gate, tuning=tuning)
        recorder = Recorder.resuming(folder, header, Scrubber.of(matrix, executor.cache.root))
        interrupted, trouble = False, None
        try:
            recorder.begin(header, [survey.machine for survey in surveys])
            work(Session(matrix, models, surveys, executor, exporter, recorder, matrix.settings))
            signals.ending()
        except KeyboardInterrupt:
            interrupted = True
        except JournalError as error:
            signals.ending()
            trouble = str(error)
        executor.progress.position = ""
        executor.progress.stage("writing the results")
        done = FinishedRun(summarise_any(recorder.records), folder, models, interrupted)
        return _write(done, recorder, executor.cache, trouble)


def _write(done: FinishedRun, recorder: Recorder, cache: Cache, trouble: str | None) -> FinishedRun:
    folder = recorder.folder
    if trouble:
        rescued = recorder.rescue(cache.root)
        where = f"the journal so far is in {rescued}" if rescued else "the grid so far is above"
        return replace(
            done, folder=rescued, problem=f"cannot write to {folder}: {trouble}; {where}"
        )
    try:
        write_summary(done.summary, folder)
    except OSError as error:
        remedy = "its journal is whole, and `harness report` writes the rest from it"
        return replace(done, problem=f"cannot write to {folder}: {error.strerror}; {remedy}")
    return done


def _header(command: Command, matrix: Matrix, folder: Path, fingerprint: dict[str, str]) -> Header:
    only = [word for pattern in matrix.only for word in ("--only", pattern)]
    task = "profile" if command == "profile" else "run"
    return Header(
        format=FORMAT_WITH_SEARCHES if command == "tune" else FORMAT,
        harness=__version__,
        run=uuid.uuid4().hex[:16],
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=shlex.join(["harness", task, MATRIX_FILE, *only]),
        matrix=as_yaml(matrix, folder),
        settings=StoredSettings.model_validate(matrix.settings),
        task=task,
        fingerprint={"the command": command, **fingerprint},
    )


def _fingerprint(
    matrix: Matrix, models: Models, surveys: list[Survey], fixed_machines: bool
) -> dict[str, str]:
    """Return what `--resume` requires to be unchanged, keyed by the names in its error."""
    # Usable memory shifts with each boot. A fleet's machines come and go, but their kinds stay.
    volatile = {"memory_bytes", "hourly_cost", *([] if fixed_machines else ["id", "name"])}
    machines = {digest(survey.machine.model_dump(exclude=volatile)) for survey in surveys}
    versions = defaultdict(set)
    for probed in (probed for survey in surveys for probed in survey.probed):
        versions[f"the runtime version of {probed.asked}"].add(probed.info.version or "")
    keys = dict.fromkeys(["batch_sizes", "exclude", *Settings.model_fields])
    keys |= as_data(matrix, lambda path: path.name)
    return {
        **{f"the matrix's `{key}`": digest(value) for key, value in keys.items()},
        "the selection of cells": digest(matrix.only),
        "the machine": digest(sorted(machines)),
        "the version of harness": __version__,
        **{
            f"{part} {label}": identity
            for label, model in models.items()
            if isinstance(model, Described)
            for part, identity in model.parts.items()
        },
        **{name: ", ".join(sorted(seen)) for name, seen in versions.items()},
    }
