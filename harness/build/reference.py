"""Compute the outputs that every cell of a column is checked against."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.build.answers import collect_answers, first_batch
from harness.build.cells import Artifact, PreparedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import Described, ModelData
from harness.build.requests import RUN_CODE, Dataset, FindRankings, Rankings
from harness.build.workers import infer, launchers_for, tensors_in
from harness.datamodel import DataModel
from harness.matrix import limits
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.failures import CellError, ExternalError, InvalidError
from harness.protocol.format import Reference
from harness.protocol.runtime import CellSpec
from harness.quality.outputs import unrepeatable
from harness.quality.scoring import Scoring, UserMetric
from harness.quality.task_from_outputs import fitted
from harness.registry import formats, resolve
from harness.results.records import CellKey, TargetInfo
from harness.system.hardware.machine import thread_limit, usable_cores
from harness.system.processes.process import Process
from harness.tasks.catalog import TaskSpec
from harness.tensors import Answers, Split, Tensor, as_bytes

# Chance may repeat a small random output, so a quick model is run again several times.
_MOST_REPEATS = 16
_REPEATING_NS = 200_000_000
_KEPT_BYTES = 500_000_000
_TEXTS_AT_ONCE = 16
_SAMPLED = 2**22  # values of an output, by which its metric is chosen


class _Answers(DataModel):
    """Holds each group's outputs: those of the timed inputs, then of the other batches."""

    outputs: list[list[list[Tensor]]]
    random: list[int]
    task: TaskSpec | None = None  # None where nothing can be scored
    scored: Answers | None = None  # on the data


def add_reference(
    exporter: Exporter, artifact: Artifact, column: PreparedColumn, model: Described
) -> str:
    """Give each batch its outputs. Returns who computed them: the first that loads the model."""
    *preferred, last = formats()[artifact.format].references
    for reference in preferred:
        try:
            return _add(reference, exporter, artifact, column, model)
        except CellError as error:
            if error.status not in ("unavailable", "unsupported"):
                raise
    return _add(last, exporter, artifact, column, model)


def _add(
    reference: Reference,
    exporter: Exporter,
    artifact: Artifact,
    column: PreparedColumn,
    model: Described,
) -> str:
    data = model.data if model.data and model.data.scored else None
    split = data.dataset.scored.within(data.folder) if data else Split()
    scoring = _unfitted_scoring(model, data, split, column) if data and split.parts else None
    only_fitted = data and (data.only_fitted or data.dataset.as_in_0_2)
    # A kept worker still holds its model, and a user's code may have left anything behind.
    is_small = (model.description.size_bytes or math.inf) < _KEPT_BYTES
    reusable = bool(is_small and artifact.recipe and artifact.recipe.kind not in RUN_CODE)

    def build(out: Path) -> None:
        exporter.progress.stage(f"computing the reference for {column.title}")
        spec = CellSpec(threads=thread_limit(), cores=usable_cores(), options=reference.options)
        settings = resolve(reference.runtime, spec)
        target = Target(runtime=reference.runtime)
        cell = PreparedCell(
            key=CellKey(column.machine, column.model, column.batch_size, reference.name),
            target=target,
            info=TargetInfo(runtime=target.runtime, device=target.device),
            settings=settings,
            artifact=artifact,
        )
        job = column.replace(settings=Settings(runs=1)).job(cell)
        launcher = launchers_for(target, exporter.cache, exporter.progress).trial
        with exporter.worker(launcher, job, column.settings.timeout, reusable) as process:
            answers = _computed(process, column, out)
            if data and scoring:
                exporter.progress.stage(f"scoring the reference for {column.title}")
                answers.task = _fitted_task(process, data.dataset, scoring, answers, out)
                if answers.task and not only_fitted:
                    answers.scored = _scored(
                        process, scoring.replace(task=answers.task), artifact, data.dataset, out
                    )
        (out / "outputs.json").write_text(answers.model_dump_json(), encoding="utf-8")

    weights = artifact.recipe and artifact.recipe.weights
    given = [[b.model_dump(include={"inputs"}) for b in (g, *g.others)] for g in column.groups]
    scored = scoring and scoring.model_dump(exclude={"user_metric", "files"})
    content = exporter.by_content([artifact.content, weights and Path(weights), given, scored])
    key = [
        reference.name,
        content,
        column.plan,
        data and (data.dataset.identity, only_fitted),
    ]
    # Nobody can know all that a user's metric depends on, so its scores are never kept.
    folder = exporter.entry("reference", key, build, kept=not (scoring and scoring.user_metric))
    answers = _Answers.model_validate_json((folder / "outputs.json").read_bytes())
    column.random = answers.random
    column.task = answers.task
    if scoring and answers.task and answers.scored:
        expected = answers.scored.replace(values=answers.scored.values.within(folder))
        column.scoring = scoring.replace(task=answers.task, expected=expected)
    for group, outputs in zip(column.groups, answers.outputs, strict=True):
        del group.others[len(outputs) - 1 :]
        for batch, tensors in zip([group, *group.others], outputs, strict=True):
            batch.reference = [tensor.within(folder) for tensor in tensors]
    _add_rankings(exporter, artifact, column, folder.name)
    return reference.name


def _computed(process: Process, column: PreparedColumn, out: Path) -> _Answers:
    repeats = _REPEATING_NS // max(1, process.wait_for("ready")["cycle_ns"])
    process.send("finish")
    timed = [
        tensors_in(process.folder, described) for described in process.wait_for("result")["outputs"]
    ]
    random: set[int] = set()
    for _ in range(0 if column.workload.uses_decoder else max(1, min(repeats, _MOST_REPEATS))):
        for group, first in zip(column.groups, timed, strict=True):
            random |= unrepeatable(first, infer(process, group.inputs))
    outputs = []
    for number, (group, first) in enumerate(zip(column.groups, timed, strict=True)):
        size = sum(tensor.file.stat().st_size for tensor in first) * len(column.groups)
        room = max(1, limits.CHECKED_BYTES // max(1, size)) if len(random) < len(first) else 0
        outputs.append([_moved(first, out, f"{number}")])
        for place, batch in enumerate(group.others[:room]):
            outputs[-1].append(_moved(infer(process, batch.inputs), out, f"{number}-{place}"))
    return _Answers(outputs=outputs, random=sorted(random))


def _unfitted_scoring(
    model: Described, data: ModelData, split: Split, column: PreparedColumn
) -> Scoring:
    dataset, inputs = data.dataset, column.groups[0].inputs
    metric = model.spec.data and model.spec.data.metric
    folder = data.folder / "preprocessor"
    return Scoring(
        split=split,
        batch_size=next(tensor.shape[0] for tensor in inputs if tensor.name in dataset.shapes),
        task=dataset.task or TaskSpec(name="unknown"),
        class_names=[names[0] for names in dataset.preprocessing.classes],
        files=[
            as_bytes(file) for file in (*folder.glob("dense-*.npz"), *folder.glob("tokenizer.json"))
        ],
        constants=[tensor for tensor in inputs if tensor.name not in dataset.shapes],
        user_metric=metric
        and UserMetric(file=metric[0], name=metric[1], reads=dataset.metric_files),
    )


def _fitted_task(
    process: Process, dataset: Dataset, scoring: Scoring, answers: _Answers, out: Path
) -> TaskSpec | None:
    """Settle the task on the reference's outputs. None means that nothing can be scored."""
    split, size = scoring.split, scoring.batch_size
    seen = [batch for group in answers.outputs for batch in group]
    outputs = []
    if scoring.task.kind.is_teacher_forced and not scoring.user_metric:
        return scoring.task  # it has nothing to settle, and a request takes seconds
    for position, first in enumerate(
        first_batch(process, split.parts[0].inputs, scoring.constants, size)
    ):
        alike = [
            batch[position].within(out) for batch in seen if batch[position].shape == first.shape
        ]
        rows = [t.read() for t in (first, *alike[: _SAMPLED // max(1, first.row_size)])]
        outputs.append((first.name, np.concatenate([np.atleast_1d(array) for array in rows])))
    if scoring.user_metric:  # the task then serves only a deployment
        with suppress(ValueError):
            if dataset.task:
                return fitted(dataset.task, outputs, split, False, scoring.class_names)
        return TaskSpec(name="unknown")
    try:
        task = fitted(dataset.task, outputs, split, split.labelled, scoring.class_names)
    except ValueError as error:
        assumed = f"for {dataset.task.name} ({dataset.task.origin}), " if dataset.task else ""
        advice = "set `task`, or give `data` a `metric: file.py:function`"
        raise InvalidError(f"{assumed}{error}; {advice}") from None
    if task and split.labelled and (classes := task.build().class_count()):
        _check_labels(dataset, task, classes)
    return task


def _check_labels(dataset: Dataset, task: TaskSpec, classes: int) -> None:
    folders = len(dataset.preprocessing.classes)
    if dataset.classes_by_order and folders != classes:
        raise InvalidError(
            f"the model has {classes} classes and no names for them, so {folders} folders cannot "
            "be matched by their order; add the missing ones, or name each by its class's number"
        )
    known = f"the model's go from 0 to {classes - 1}"
    if (highest := dataset.highest_label) and highest[0] >= classes:
        advice = (
            "; for a quantity, give `task: regression`"
            if task.settings.get("threshold") is not None
            else ""
        )
        raise InvalidError(f"{highest[1]}: unknown label {highest[0]}; {known}{advice}")
    if dataset.has_black_and_white_masks and classes > 2:
        raise InvalidError(f"the masks hold only 0 and 255, which names no class; {known}")
    if dataset.has_negative_label and task.name == "classification" and not task.settings["values"]:
        raise InvalidError(f"the label -1 may be a class, or may stand for none; {known}")


def _scored(
    process: Process, scoring: Scoring, artifact: Artifact, dataset: Dataset, out: Path
) -> Answers:
    # A transformer reads all its weights for each batch, however few its tokens.
    is_transformer = artifact.recipe and artifact.recipe.kind == "huggingface"
    plain = not (scoring.user_metric or scoring.build_task().is_teacher_forced)
    if batched := bool(is_transformer and dataset.preprocessing.takes == "text" and plain):
        scoring = scoring.replace(batch_size=max(scoring.batch_size, _TEXTS_AT_ONCE))
    try:
        answers = collect_answers(process, scoring, out, any_batch=batched)
    except CellError as error:
        if scoring.user_metric and error.status == "failed" and not error.external:
            raise InvalidError(f"cannot score the data: {error}", "data", "metric") from error
        raise
    return answers.replace(values=as_bytes(Path(answers.values.name)))


def _moved(tensors: list[Tensor], out: Path, stem: str) -> list[Tensor]:
    names = [Path(f"output-{stem}.{number}.bin") for number in range(len(tensors))]
    for tensor, name in zip(tensors, names, strict=True):
        shutil.move(tensor.file, out / name)
    return [t.replace(file=name) for t, name in zip(tensors, names, strict=True)]


def _add_rankings(
    exporter: Exporter, artifact: Artifact, column: PreparedColumn, content: str
) -> None:
    """Record which integer outputs are the indices of a top-k or a sort."""
    batches = [batch for group in column.groups for batch in (group, *group.others)]
    integers = any("int" in tensor.dtype for tensor in batches[0].reference)
    if column.workload.uses_decoder or not integers or not formats()[artifact.format].selections:
        return
    task = FindRankings(
        format=artifact.format, path=artifact.path, recipe=artifact.recipe, batches=batches
    )
    try:
        answer, folder = exporter.cached(
            task, Rankings, f"looking for ties in {column.title}", content
        )
    except ExternalError:
        raise
    except CellError:
        return  # the indices are then compared as they are
    for batch, rankings in zip(batches, answer.by_batch, strict=True):
        batch.rankings = [r.replace(scores=r.scores.within(folder)) for r in rankings]
