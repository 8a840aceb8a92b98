"""A whole tuning. Its journal holds the confirmation, and `search/` that of the search."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from harness.build.models import Described
from harness.commands.tune.space import families_of
from harness.commands.tune.standings import Evidence
from harness.commands.tune.tuner import Course, Tuner, allowance
from harness.deploy.folder import deploy_winners
from harness.engine.plan import PlannedColumn, Survey
from harness.engine.recorder import MATRIX_FILE
from harness.engine.rounds import Rounds
from harness.engine.session import FinishedRun, RunContext, run_matrix
from harness.errors import BadInputError
from harness.executors.local import LocalExecutor
from harness.matrix.matrix import Exclusion, Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.saving import as_yaml
from harness.matrix.settings import Settings
from harness.protocol.load import SAMPLES_FOR
from harness.results.cells import Results
from harness.results.records import Goal, MachineRecord, Search, StoredSettings
from harness.stats.stopping import FEWEST_ROUNDS
from harness.system.cache import Cache
from harness.system.processes import deadline
from harness.system.processes.deadline import OutOfTimeError
from harness.system.progress import Progress

_GUIDING_SAMPLES, _GUIDING_TEXTS = 400, 12
_WITHIN_MAX_DROP = 30  # samples, of those that confirm
_SHORT_LOOK = {"runs": 10, "average_last": 5, "duration": 1.0, "generation_runs": 2}
_SHORTEST_TIMEOUT = 20
_FOR_P99 = SAMPLES_FOR["p99"] // FEWEST_ROUNDS  # in each trial


@dataclass(frozen=True)
class Tuned:
    run: FinishedRun
    models: dict[str, Described]  # as they were read, which spares a deployment reading them again


def tune_matrix(
    matrix: Matrix, goal: Goal, seconds: float, out: Path | None, progress: Progress, resume: bool
) -> Tuned:
    """Raises OutOfTimeError where the time ends before the models are even read."""
    models = [_with_samples(model, matrix.settings.max_drop) for model in matrix.models]
    matrix = with_traffic(replace(matrix, models=models), goal, seconds)
    executor = _TuningExecutor(Cache(progress), progress, matrix=matrix, goal=goal, seconds=seconds)
    done = run_matrix(matrix, out, progress, resume=resume, executor=executor, command="tune")
    return Tuned(done, executor.models)


def _with_samples(model: ModelSpec, max_drop: float) -> ModelSpec:
    """Some guide the search. Scoring is slow, so a wide `max_drop` is confirmed on fewer."""
    if not (data := model.data):
        return model
    held_back = data.held_back or (_GUIDING_TEXTS if model.generate else _GUIDING_SAMPLES)
    sizes = {"held_back": held_back, "guide": True}
    if "samples" not in data.model_fields_set and max_drop:
        sizes["samples"] = min(
            data.samples, max(_GUIDING_SAMPLES, round(_WITHIN_MAX_DROP / max_drop))
        )
    return model.replace(data=data.replace(**sizes))


@dataclass(kw_only=True)
class _TuningExecutor(LocalExecutor):
    matrix: Matrix
    goal: Goal
    seconds: float
    models: dict[str, Described] = field(default_factory=dict)
    _tuners: dict[str, Tuner] = field(default_factory=dict)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with LocalExecutor.opened(self), deadline.within(allowance(self.seconds)):
            yield

    def measure(self, grids: list[tuple[Survey, list[PlannedColumn]]], context: RunContext) -> None:
        [(survey, columns)] = grids
        self.models = {each.model: each.described for each in columns if each.described}
        hopeless = {each.model for each in columns} - {c.model for c in columns if c.runnable}
        context.lay_out([each for each in columns if each.model in hopeless], survey.machine.id)
        searching = self._search_context(context, survey)
        left = [model for label, model in self.models.items() if label not in hopeless]
        self._tuners = {
            model.label: self._tuner(model, survey, searching, context, self.seconds / len(left))
            for model in left
        }
        ended = {
            s.model: s
            for s in context.recorder.header.searches
            if s.finished and s.goal == self.goal
        }
        for search in ended.values():
            self._publish(search, context)
        due = [tuner for label, tuner in self._tuners.items() if label not in ended]
        for number, tuner in enumerate(due):
            with deadline.within(deadline.left() / (len(due) - number)):
                tuner.run()

    def _search_context(self, context: RunContext, survey: Survey) -> RunContext:
        """Short trials on other random inputs, and a timeout that a hang cannot use all up."""
        settings = context.settings
        changes = {key: min(value, getattr(settings, key)) for key, value in _SHORT_LOOK.items()}
        changes["timeout"] = min(settings.timeout, max(_SHORTEST_TIMEOUT, self.seconds / 4))
        short = Settings.model_validate(
            settings.model_dump() | changes | {"trials": "auto", "percentile": None}
        )
        recorder = context.recorder.beneath("search")
        if not recorder.records:
            own = {
                "run": f"{context.recorder.header.run}-search",
                "searches": [],
                "settings": StoredSettings.model_validate(short),
            }
            header = context.recorder.header.replace(**own)
            recorder.add(header, MachineRecord(machine=survey.machine))
        return replace(context, recorder=recorder, settings=short, input_seed=settings.seed + 1)

    def _tuner(
        self,
        model: Described,
        survey: Survey,
        searching: RunContext,
        confirming: RunContext,
        seconds: float,
    ) -> Tuner:
        machine, guided, counts = survey.machine.id, model, (0, 0)
        if (data := model.data) and data.scored:
            guiding = data.dataset.guiding
            held = data.dataset.replace(scored=guiding, scored_if_calibrated=guiding)
            guided = replace(model, data=replace(data, dataset=held, scored=bool(guiding.rows)))
            counts = guiding.distinct, data.dataset.scored.distinct
        return Tuner(
            families_of(self.matrix, model, survey, self.goal.objective),
            self.goal,
            Evidence(*counts, self.matrix.settings.max_drop),
            Course(self.matrix, guided, machine, searching, guides=True),
            Course(self.matrix, model, machine, confirming),
            Rounds(machine, self.cache, self.progress),
            seconds,
            lambda search: self._publish(search, confirming),
        )

    def _publish(self, search: Search, context: RunContext) -> None:
        """The header comes again, with the search so far and a matrix of the finalists."""
        recorder = context.recorder
        searches = {each.model: each for each in (*recorder.header.searches, search)}
        matrix = as_yaml(self._matrix_of_finalists(), recorder.folder)
        changes = {"searches": list(searches.values()), "matrix": matrix}
        recorder.add(recorder.header.replace(**changes))
        with suppress(OSError):  # the journal holds it too
            (recorder.folder / MATRIX_FILE).write_text(matrix, encoding="utf-8")

    def _matrix_of_finalists(self) -> Matrix:
        finalists = {label: tuner.confirmed for label, tuner in self._tuners.items()}
        targets = {c.target.label: c.target for own in finalists.values() for c in own}
        models, exclude = [], []
        for model in self.matrix.models:
            keys = [each.key for each in finalists.get(model.label, [])]
            sizes = sorted({size for size, _ in keys}, key=lambda size: size or 0)
            models += [model.replace(batch_sizes=[*filter(None, sizes)] or None)] * bool(keys)
            exclude += [
                Exclusion(
                    model=[model.label], target=rest, batch_size=[str(size)] if size else None
                )
                for size in sizes
                if (rest := [label for label in targets if (size, label) not in keys])
            ]
        if not models:
            return self.matrix
        return replace(
            self.matrix,
            models=models,
            targets=[*targets.values()],
            exclude=exclude,
            batch_sizes=None,
        )


def with_traffic(matrix: Matrix, goal: Goal, seconds: float) -> Matrix:
    """Targets get the goal's rate, and trials are just long enough to confirm its budgets."""
    limit, keys = goal.budgets.get("p99"), dict[str, Any]()
    if goal.objective == "capacity":
        if goal.rate or not (limit or all(target.max_p99 for target in matrix.targets)):
            raise BadInputError(
                "--for capacity finds the rate that --max-p99 allows; give that, and no --rate"
            )
        keys = {"rate": "max", "max_p99": limit} if limit else {}
    elif goal.rate:
        keys = {"rate": goal.rate, "max_p99": None}
    renamed = {target.label: target.replace(**keys) for target in matrix.targets}
    targets = list({target.label: target for target in renamed.values()}.values())
    rates = {target.rate for target in targets}
    if len(rates) > 1:
        raise BadInputError("tune takes one `rate` for all targets")
    [rate], given = rates, matrix.settings.model_dump()
    if rate and goal.objective == "throughput":
        raise BadInputError(
            "at a rate, the throughput is that rate; leave it out, or use --for capacity"
        )
    if rate and matrix.settings.percentile:  # no `duration` is given
        given["duration"] = max(seconds / 60, _FOR_P99 / rate if limit and rate != "max" else 0)
        given["percentile"] = 99 if rate == "max" else None
    elif limit and not rate and given["average_last"] < _FOR_P99:
        given |= {"runs": _FOR_P99 + 10, "average_last": _FOR_P99}

    def named(patterns: list[str]) -> list[str]:
        return patterns + [renamed[each].label for each in patterns if keys and each in renamed]

    return replace(
        matrix,
        settings=Settings.model_validate(given),
        targets=targets,
        only=named(matrix.only),
        exclude=[r.replace(target=r.target and named(r.target)) for r in matrix.exclude],
        keys=matrix.keys
        | {("targets", t.label): matrix.keys["targets", old] for old, t in renamed.items()},
    )


def tune_and_deploy(
    matrix: Matrix, goal: Goal, seconds: float, out: Path | None, progress: Progress, resume: bool
) -> tuple[FinishedRun, Results]:
    try:
        tuned = tune_matrix(matrix, goal, seconds, out, progress, resume)
    except OutOfTimeError:
        raise TimeoutError(f"{seconds:g} s is too short even to read the model") from None
    results, folder = tuned.run.summary, tuned.run.folder
    assert isinstance(results, Results)
    winners = [results.cell(r.model, r.batch_size, r.target) for r in results.recommendations]
    if winners and folder and not tuned.run.problem:
        if (folder / "deploy").exists():  # the user may have added to it
            names = (folder / f"deploy-earlier-{number}" for number in count(1))
            (folder / "deploy").rename(next(name for name in names if not name.exists()))
        try:
            one_each = len(matrix.models) > 1
            deploy_winners(
                [folder], results, winners, folder / "deploy", one_each, progress, tuned.models
            )
        except BadInputError as error:
            progress.notice(f"no deployment was written: {error}")
    return tuned.run, results
