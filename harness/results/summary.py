"""Turn records into results. This is the one place where statistics are computed."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, islice
from pathlib import Path

from harness import messages
from harness.errors import BadInputError
from harness.matrix.settings import Settings
from harness.protocol.failures import CellError
from harness.protocol.workload import Workload
from harness.results import journal
from harness.results.cell_settings import rebuilt
from harness.results.cells import Cell, Recommendation, Results, Run, columns_of
from harness.results.choice import recommend, with_searches
from harness.results.figures import MeasuredRuns, cost_per_million, figures
from harness.results.journal import CellState, RunState, replay
from harness.results.ranking import alpha_for, places, speed, without_drift
from harness.results.records import CellKey, Failure, Machine, Record, TargetInfo, WorkloadRecord
from harness.results.verdicts import with_verdicts
from harness.results.warnings import notes_of, warnings_of

NOT_REACHED = Failure(status="skipped", reason="not reached")


def load(*folders: Path | str) -> Results:
    """Compute the results of one or more folders from their journals."""
    return summarise(record for folder in folders for record in read_results(Path(folder)))


def read_results(folder: Path) -> list[Record]:
    """Read a folder's journal, and refuse that of a profile."""
    records = journal.read(folder)
    if journal.is_profile(records):
        raise BadInputError(f"{folder} holds a profile; give a folder that `harness run` wrote")
    return records


def summarise(records: Iterable[Record]) -> Results:
    """Compute results from one journal's records, or several journals' one after another."""
    runs = replay(records)
    results, studies = _measured(runs)
    cells: list[Cell] = []
    recommendations: list[Recommendation] = []
    for study, study_cells in studies:
        study_cells = _ranked(study_cells, min(map(alpha_for, study.methods)))
        cells += study_cells
        recommendations += [
            recommendation
            for column in columns_of(cell for cell in study_cells if cell.is_valid)
            if (recommendation := recommend(column.cells, study.methods))
        ]
    results = results.replace(cells=cells, recommendations=recommendations)
    # Pooled with another run's, a model's cells are no longer what its search confirmed.
    shared = {(s.machine, s.model) for s, _ in studies if s.methods[1:] or s.name != s.model}
    searches = [
        s for run in runs for s in run.searches.values() if (s.machine, s.model) not in shared
    ]
    return _mark_recommended(with_searches(results, searches))


def _mark_recommended(results: Results) -> Results:
    """Mark the recommended cells, unless the run compares two models."""
    keys = {recommendation.key for recommendation in results.recommendations}
    cells = [
        cell.replace(recommended=True) if cell.key in keys and not results.gate else cell
        for cell in results.cells
    ]
    return results.replace(cells=cells)


def unranked(records: Iterable[Record], uncorrected: bool = False) -> Results:
    """Compute each cell's figures without ranks, which is far cheaper than comparing all pairs.

    With `uncorrected`, no verdict on quality is corrected for the number of candidates.
    """
    return _measured(replay(records), uncorrected)[0]


def _measured(
    runs: list[RunState], uncorrected: bool = False
) -> tuple[Results, list[tuple["_Study", list[Cell]]]]:
    machines = _machines(runs)
    studies = [
        (study, _cells(study, machines[study.machine], uncorrected)) for study in _studies(runs)
    ]
    adjusted = iter(without_drift([cell for _, cells in studies for cell in cells]))
    studies = [(study, list(islice(adjusted, len(cells)))) for study, cells in studies]
    results = Results(
        runs=[Run(id=run.header.run, **dict(run.header) | {"matrix": run.matrix}) for run in runs],
        machines=list(machines.values()),
        workloads=[
            workload.replace(model=study.name)
            for study, _ in studies
            for workload in study.workloads.values()
        ],
        cells=[cell for _, study_cells in studies for cell in study_cells],
        gate=runs[0].header.gate if len(runs) == 1 else None,
    )
    return results, studies


def _machines(runs: list[RunState]) -> dict[str, Machine]:
    """Return machines by id. One that was resized or upgraded between runs gets a new id."""
    machines: dict[str, Machine] = {}
    for run in runs:
        for stored_id, machine in list(run.machines.items()):
            ids = (stored_id if number == 1 else f"{number}-{stored_id}" for number in count(1))
            new_id = next(id_ for id_ in ids if _unchanged(machines.get(id_, machine), machine))
            if new_id != stored_id:
                run.rename(stored_id, new_id)
            latest = run.machines[new_id]
            cost = latest.hourly_cost or machines.get(new_id, latest).hourly_cost
            machines[new_id] = latest.replace(hourly_cost=cost)
    return machines


def _unchanged(a: Machine, b: Machine) -> bool:
    same_memory = math.isclose(
        a.memory_bytes, b.memory_bytes, rel_tol=0.02
    )  # boots differ a little
    return same_memory and a.replace(memory_bytes=b.memory_bytes).kind == b.kind


@dataclass
class _Study:
    """Pools the runs that measured one model on one machine in the same way."""

    machine: str
    model: str
    name: str  # the model's, numbered where an earlier run meant something else by it
    settings: Settings
    tuned: bool = False
    methods: list[Settings] = field(default_factory=list)  # of each of its runs
    workloads: dict[int | None, WorkloadRecord] = field(default_factory=dict)
    cells: dict[tuple[int | None, str], list[tuple[str, CellState]]] = field(default_factory=dict)

    def accepts(self, run: RunState, keys: list[CellKey]) -> bool:
        def same_workload(key: CellKey) -> bool:
            pooled, added = self.workloads.get(key.batch_size), run.workloads.get(key.column)
            if added is None or not self.workloads:
                return True
            if pooled is None:  # an identity does not depend on the batch size
                return any(
                    workload.identity == added.identity for workload in self.workloads.values()
                )
            return (pooled.identity, pooled.groups) == (added.identity, added.groups)

        workloads = {run.cells[key].spec.workload for key in keys}
        same = all(_method(self.settings, w) == _method(run.header.settings, w) for w in workloads)
        return same and all(map(same_workload, keys))

    def add(self, run: RunState, keys: list[CellKey]) -> None:
        self.methods.append(run.header.settings)
        self.tuned |= (self.machine, self.model) in run.searches
        for key in keys:
            _, _, batch_size, target = key
            if workload := run.workloads.get(key.column):
                self.workloads[batch_size] = workload
            state, name, number = run.cells[key], target, 1
            while not all(_poolable(state, s) for _, s in self.cells.get((batch_size, name), [])):
                number += 1
                name = f"{target} ({number})"
            self.cells.setdefault((batch_size, name), []).append((run.header.run, state))


def _method(settings: Settings, workload: Workload) -> object:
    """Return the settings that change what a trial's figure means."""
    names = {"runs", "average_last", "duration", "seed", "mode"}
    return workload.method(settings).model_dump(include=names)


def _poolable(a: CellState, b: CellState) -> bool:
    def stack(spec: TargetInfo) -> object:
        return spec.model_dump(exclude={"installed_bytes", "runtime_title"})

    same_settings = a.settings == b.settings or None in (a.settings, b.settings)
    return not (a.measured and b.measured) or (stack(a.spec) == stack(b.spec) and same_settings)


def _studies(runs: list[RunState]) -> list[_Study]:
    studies: dict[tuple[str, str], list[_Study]] = {}
    for run in runs:
        by_model: dict[tuple[str, str], list[CellKey]] = {}
        for key in run.cells:
            by_model.setdefault(key[:2], []).append(key)
        for (machine, model), keys in by_model.items():
            namesakes = studies.setdefault((machine, model), [])
            study = next((study for study in namesakes if study.accepts(run, keys)), None)
            if study is None:
                name = f"{model} ({len(namesakes) + 1})" if namesakes else model
                namesakes.append(study := _Study(machine, model, name, run.header.settings))
            study.add(run, keys)
    return [study for namesakes in studies.values() for study in namesakes]


def _cells(study: _Study, machine: Machine, uncorrected: bool) -> list[Cell]:
    cells = [_cell(study, key, attempts, machine) for key, attempts in study.cells.items()]
    max_drop = min(settings.max_drop for settings in study.methods)
    has_data = any(workload.has_data for workload in study.workloads.values())
    if uncorrected:
        return [with_verdicts([cell], max_drop, has_data)[0] for cell in cells]
    return with_verdicts(cells, max_drop, has_data, in_turn=study.tuned)


def _cell(
    study: _Study,
    key: tuple[int | None, str],
    attempts: list[tuple[str, CellState]],
    machine: Machine,
) -> Cell:
    batch_size, target = key
    # The latest of the attempts that got furthest.
    run, state = max(reversed(attempts), key=lambda pair: (pair[1].measured, pair[1].reached))
    names = {"machine": study.machine, "model": study.name, "batch_size": batch_size}
    common: dict[str, object] = {**names, "target": target, "run": run, "spec": state.spec}
    common |= {"settings": state.settings, "matrix_model": study.model}
    if not state.measured:
        return Cell.model_validate({**common, **dict(state.failure or NOT_REACHED)})

    workload = study.workloads.get(batch_size)
    by_id = {
        id_: t for _, attempt in attempts if attempt.measured for id_, t in attempt.trials.items()
    }
    trials = list(by_id.values())
    groups = workload.groups if workload else []
    measured = [MeasuredRuns.of(trial, groups, study.settings, state.spec) for trial in trials]
    if not all(runs.total.size for runs in measured):
        raise BadInputError(f"the journal is damaged: a trial of {target} has too few samples")
    if state.settings is None:
        with suppress(CellError):  # this release would not have run it
            common["settings"] = rebuilt(
                state.spec, trials[-1].actual, workload, study.settings.mode
            )
    notes = notes_of(trials, state.spec, workload)
    if study.name != study.model:
        notes.append(messages.OTHER_MODEL.format(study.model))
    if target != trials[0].target:
        notes.append(messages.OTHER_STACK.format(trials[0].target))
    notes += [
        messages.OTHER_OUTCOME.format(attempt.failure.status, attempt.failure.reason)
        for _, attempt in attempts
        if attempt.failure and attempt.reached
    ]
    warnings = warnings_of(measured, state.spec, workload, machine)
    common |= figures(measured, state.spec, workload, machine.usable_cpus)
    cell = Cell.model_validate({**common, "warnings": warnings, "notes": notes})
    cost = cost_per_million(cell, workload, machine.hourly_cost)
    return cell.replace(cost_per_million=cost)


def _ranked(cells: list[Cell], alpha: float) -> list[Cell]:
    ranked = {}
    for column in columns_of(cell for cell in cells if cell.is_valid):
        column_places = places([speed(cell) for cell in column.cells], alpha)
        for cell, place in zip(
            column.cells[0].spec.workload.with_ranks(column.cells, alpha),
            column_places,
            strict=True,
        ):
            ranked[cell.key] = cell.replace(**asdict(place))
    return [ranked.get(cell.key, cell) for cell in cells]
