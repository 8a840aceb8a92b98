"""Run a whole tuning. The main journal holds the confirmation, and `search/` the screening."""

import shlex
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.build.models import Described
from harness.commands.deploy import deploy_winners, holds, set_aside
from harness.commands.tune.phase import TuningPhase
from harness.commands.tune.space import Candidate, families_of
from harness.commands.tune.standings import Evidence
from harness.commands.tune.tuner import Tuner, allowance
from harness.deploy.deployment import NotDeployableError
from harness.engine.probe import Survey
from harness.engine.recorder import MATRIX_FILE, header_of
from harness.engine.session import Executor, FinishedRun, Session, run_session
from harness.errors import BadInputError, FailedCheckError, option
from harness.matrix.document import parse_document
from harness.matrix.matrix import Exclusion, Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.reading import load_matrix
from harness.matrix.saving import as_yaml
from harness.matrix.settings import Settings
from harness.matrix.support import why_not_loadable
from harness.matrix.targets import Target
from harness.protocol.load import LIMITS, SAMPLES_FOR, limits_of
from harness.results.journal import replay
from harness.results.records import Goal, Search, SearchRecord, Tried, Tuning
from harness.stats.stopping import FEWEST_ROUNDS
from harness.system.processes import deadline
from harness.system.progress import Progress

_USUAL_SECONDS, _LONG_SECONDS = 300, 900
_GUIDING_SAMPLES, _GUIDING_TEXTS = 400, 12
_WITHIN_MAX_DROP = 30  # confirm on enough samples that `max_drop` equals this many
_SCREENING = {"runs": 10, "average_last": 5, "duration": 1.0, "generation_runs": 2}
_NO_PERCENTILE = {"percentile": None, "generation_percentile": None}
_SHORTEST_TIMEOUT = 20
_CALLERS, _CALLERS_OF_DECODER = 32, 8  # that keep a server busy, so that its throughput shows
_FOR_P99 = SAMPLES_FOR["p99"] // FEWEST_ROUNDS  # in each trial
_FOR_P90 = SAMPLES_FOR["p90"] // FEWEST_ROUNDS


def tune_matrix(
    matrix: Matrix,
    goal: Goal,
    time: float | None,
    executor: Executor,
    out: Path | None,
    resume: bool,
) -> FinishedRun:
    """Tune each model on each kind of machine, and write the winners' deployments."""
    is_slow = any(model.workload.uses_decoder for model in matrix.models)
    is_slow |= bool(goal.rate) or any(target.served for target in matrix.targets)
    seconds = time or (_LONG_SECONDS if is_slow else _USUAL_SECONDS)
    begun = header_of(out) if resume else None
    tuning = Tuning(goal=goal, seconds=begun.tuning.seconds if begun and begun.tuning else seconds)
    models = [_with_samples(model, matrix.settings.max_drop) for model in matrix.models]
    matrix = with_traffic(replace(matrix, models=models), goal, tuning.seconds)
    return _tune(matrix, tuning, seconds, executor, out, resume)


def resume_tuning(folder: Path, time: float | None, executor: Executor) -> FinishedRun:
    """Go on with the tuning in a folder, as it was begun."""
    if not ((header := header_of(folder)) and header.tuning):
        raise BadInputError(
            f"{folder} holds no tuning that this release began; "
            f"to start one on its models, tune {folder / MATRIX_FILE}"
        )
    only = shlex.split(header.command)[4::2]
    matrix = load_matrix(parse_document(header.matrix, str(folder / MATRIX_FILE)), only=only)
    return _tune(matrix, header.tuning, time or header.tuning.seconds, executor, folder, True)


def _tune(
    matrix: Matrix,
    tuning: Tuning,
    seconds: float,
    executor: Executor,
    out: Path | None,
    resume: bool,
) -> FinishedRun:
    def work(session: Session) -> None:
        executor.on_each_kind(session.surveys, _Tuning(session, tuning.goal, seconds).tune_on)

    try:
        limit = allowance(seconds)
        done = run_session("tune", work, matrix, executor, out, resume, None, limit, tuning)
    except deadline.OutOfTimeError:
        raise TimeoutError(
            f"{seconds:g} s is too short even to read the model and find the devices; "
            f"give a longer {option('time')}"
        ) from None
    if done.folder and not done.problem:
        try:
            _deploy(done, done.folder, executor.progress)
        except (BadInputError, FailedCheckError) as error:
            return replace(done, problem=f"{error}; the results are in {done.folder}")
    return done


def _deploy(done: FinishedRun, folder: Path, progress: Progress) -> None:
    results, out = done.results, folder / "deploy"
    winners = [cell for cell in results.cells if cell.recommended]
    one_each = len(done.models) > 1 or len(results.machines) > 1
    if holds(out, winners):
        progress.notice(f"{out} holds the winner's deployment already")
        return
    try:
        if winners:
            deploy_winners([folder], results, winners, out, one_each, progress, done.models, True)
            return
    except NotDeployableError as error:
        progress.notice(str(error))
    set_aside(out, progress)


class _Tuning:
    """Runs the searches of one command, with a thread for each kind of machine."""

    def __init__(self, session: Session, goal: Goal, seconds: float) -> None:
        self._session, self._goal, self._seconds = session, goal, seconds
        self._tuners: list[Tuner] = []
        self._publishing = threading.Lock()
        self._reading_seconds = allowance(seconds) - deadline.left()
        # Screening has short trials on other random inputs, and a timeout that leaves time over.
        settings = session.settings
        short = {key: min(value, getattr(settings, key)) for key, value in _SCREENING.items()}
        timeout = min(settings.timeout, max(_SHORTEST_TIMEOUT, seconds / 4))
        screening = settings.replace(**short, timeout=timeout, trials="auto", **_NO_PERCENTILE)
        self._screening = session.beneath("search", screening, settings.seed + 1)

    def tune_on(self, survey: Survey) -> None:
        session, columns = self._session, self._session.columns(survey)
        models = {c.described.label: c.described for c in columns if c.runnable and c.described}
        session.lay_out([column for column in columns if column.place[0] not in models])
        [run] = replay(session.recorder.records[:])
        due = []
        for label, model in models.items():
            tuner = self._tuner(model, survey, self._seconds / len(models))
            self._tuners.append(tuner)
            earlier = run.searches.get((survey.machine.id, label))
            if earlier and earlier.finished and earlier.goal == self._goal:
                self._publish(earlier)
            else:
                due.append(tuner)
        for number, tuner in enumerate(due):
            with deadline.within(deadline.left() / (len(due) - number)):
                tuner.run()

    def _tuner(self, model: Described, survey: Survey, seconds: float) -> Tuner:
        machine, guided, max_drop = survey.machine.id, model, self._session.settings.max_drop
        evidence = Evidence(0, 0, max_drop)
        if (data := model.data) and data.scored:
            guiding = data.dataset.guiding
            dataset = data.dataset.replace(scored=guiding, scored_if_calibrated=guiding)
            guided = replace(model, data=replace(data, dataset=dataset, scored=bool(guiding.rows)))
            task, scored = data.dataset.task, data.dataset.scored
            smooth = bool(task and not task.build().is_right_or_wrong(scored.labelled))
            evidence = Evidence(guiding.distinct, scored.distinct, max_drop, smooth)
        return Tuner(
            families_of(self._session.matrix, model, survey, self._goal.objective),
            self._goal,
            evidence,
            TuningPhase(self._screening, guided, machine, guides=True),
            TuningPhase(self._session, model, machine),
            seconds,
            self._publish,
            _unbuilt(model, survey),
            {"reading the model and finding the devices": self._reading_seconds},
        )

    def _publish(self, search: Search) -> None:
        recorder = self._session.recorder
        with self._publishing:
            matrix = as_yaml(self._matrix_of_finalists(), recorder.folder)
            recorder.add(SearchRecord(search=search, matrix=matrix))
            recorder.save_matrix(matrix)

    def _matrix_of_finalists(self) -> Matrix:
        """Return the matrix with which `harness run` repeats the confirmation."""
        matrix, finalists = self._session.matrix, dict[str, list[Candidate]]()
        for tuner in self._tuners:
            finalists.setdefault(tuner.confirming.model.label, []).extend(tuner.confirmed)
        targets = {c.target.label: c.target for chosen in finalists.values() for c in chosen}
        models, exclude = [], []
        for model in (model for model in matrix.models if finalists.get(model.label)):
            keys = [candidate.key for candidate in finalists[model.label]]
            sizes = sorted({size for size, _ in keys}, key=lambda size: size or 0)
            models.append(model.replace(batch_sizes=[*filter(None, sizes)] or None))
            for size in sizes:
                if rest := [label for label in targets if (size, label) not in keys]:
                    at = [str(size)] if size else None
                    exclude.append(Exclusion(model=[model.label], target=rest, batch_size=at))
        if not models:
            return matrix
        return replace(
            matrix, models=models, targets=[*targets.values()], exclude=exclude, batch_sizes=None
        )


def _unbuilt(model: Described, survey: Survey) -> list[Tried]:
    """List the runtimes whose environment could not be built, so that none is left out unsaid."""
    failed = {
        probed.target.runtime: Tried(
            target=probed.target.label,
            batch_size=model.smallest_batch,
            runtime=probed.target.runtime,
            precision="fp32",
            outcome="unavailable",
            reason="; ".join(filter(None, [failure.reason, failure.remedy])),
        )
        for probed in reversed(survey.probed)
        if (failure := probed.failure) and failure.phase == "build"
        if not why_not_loadable(model.spec, probed.target.runtime_spec, model.description.plan)
    }
    return list(failed.values())


def _with_samples(model: ModelSpec, max_drop: float) -> ModelSpec:
    """Hold back samples to guide the search, and confirm on fewer if `max_drop` is wide."""
    if not (data := model.data):
        return model
    held_back = data.held_back or (
        _GUIDING_TEXTS if model.workload.uses_decoder else _GUIDING_SAMPLES
    )
    sizes = {"held_back": held_back, "guide": True}
    if "samples" not in data.model_fields_set and max_drop:
        sizes["samples"] = min(
            data.samples, max(_GUIDING_SAMPLES, round(_WITHIN_MAX_DROP / max_drop))
        )
    return model.replace(data=data.replace(**sizes))


def with_traffic(matrix: Matrix, goal: Goal, seconds: float) -> Matrix:
    """Give targets the goal's rate, and make trials just long enough to confirm its budgets."""
    limit, keys = goal.budgets.get("p99"), dict[str, Any]()
    limits = {key: goal.budgets.get(key.removeprefix("max_")) for key in LIMITS}
    if goal.objective == "capacity":
        if goal.rate or not (any(limits.values()) or all(map(limits_of, matrix.targets))):
            raise BadInputError(
                f"capacity is the rate that {option('max-p99')} allows, or {option('max-ttft')} "
                f"and {option('max-tpot')}; give that, and no {option('rate')}"
            )
        keys = {"rate": "max", **limits} if any(limits.values()) else {}
    elif goal.rate:
        keys = {"rate": goal.rate, **limits, "max_p99": None}
    is_slow = any(model.workload.uses_decoder for model in matrix.models)

    def loaded(target: Target) -> Target:
        if goal.objective == "throughput" and target.is_called and not target.concurrency:
            return target.replace(**keys, concurrency=_CALLERS_OF_DECODER if is_slow else _CALLERS)
        return target.replace(**keys)

    renamed = {target.label: loaded(target) for target in matrix.targets}
    targets = list({target.label: target for target in renamed.values()}.values())
    rates = {target.rate for target in targets}
    if len(rates) > 1:
        raise BadInputError("tune takes one `rate` for all targets")
    [rate], given = rates, matrix.settings.model_dump()
    if rate and goal.objective == "throughput":
        raise BadInputError(
            "at a rate, the throughput is that rate; leave it out, or tune for capacity"
        )
    if rate and matrix.settings.percentile:  # no `duration` is given
        for_p99 = 0 if rate == "max" else _FOR_P99 / rate
        given["duration"] = max(seconds / 60, for_p99 * bool(limit or for_p99 <= seconds / 6))
        if rate != "max":
            given |= _NO_PERCENTILE
        if rate != "max" and (limits["max_ttft"] or limits["max_tpot"]):
            given["duration"] = max(given["duration"], _FOR_P90 / rate)
    elif limit and not rate and given["average_last"] < _FOR_P99:
        given |= {"runs": _FOR_P99 + 10, "average_last": _FOR_P99}

    def named(patterns: list[str]) -> list[str]:
        return patterns + [
            renamed[pattern].label
            for pattern in patterns
            if pattern in renamed and renamed[pattern].label != pattern
        ]

    return replace(
        matrix,
        settings=Settings.model_validate(given),
        targets=targets,
        only=named(matrix.only),
        exclude=[r.replace(target=r.target and named(r.target)) for r in matrix.exclude],
        keys=matrix.keys
        | {("targets", t.label): matrix.keys["targets", old] for old, t in renamed.items()},
    )
