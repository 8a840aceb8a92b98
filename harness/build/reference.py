"""Compute the outputs that every cell of a column is checked against."""

import shutil
from pathlib import Path

import numpy as np

from harness.build.answers import collect_answers, first_batch
from harness.build.cells import Artifact, PreparedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import Described
from harness.build.requests import Dataset, FindRankings, Rankings
from harness.build.workers import infer, launchers_for, start_worker, tensors_in
from harness.datamodel import DataModel
from harness.matrix import limits
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.failures import CellError, ExternalError, InvalidError
from harness.protocol.format import Reference
from harness.protocol.runtime import CellSpec
from harness.quality.outputs import unrepeatable
from harness.quality.scorers import (
    AnyScorer,
    FunctionScorer,
    output_to_score,
    scorer_for_labels,
    scorer_without_labels,
    unscorable,
)
from harness.quality.scoring import Scoring
from harness.registry import formats, resolve
from harness.results.records import CellKey, TargetInfo
from harness.system.hardware.machine import thread_limit, usable_cores
from harness.system.processes.process import Process
from harness.tensors import Split, Tensor

# Chance may repeat a small random output, so a quick model is run again several times.
_MOST_REPEATS = 16
_REPEATING_NS = 200_000_000
_TEXTS_AT_ONCE = 16
_SAMPLED = 2**22  # values of an output, by which its metric is chosen


class _Answers(DataModel):
    """Holds each group's outputs: those of the timed inputs, then of the other batches."""

    outputs: list[list[list[Tensor]]]
    random: list[int]
    scorer: AnyScorer | None = None  # None where no metric fits the data
    scored: list[Tensor] = []  # its answers on the data, by part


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
    scorer, size = _given_scorer(model, split), column.groups[0].inputs[0].shape[0]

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
        with start_worker(launcher, job, column.settings.timeout) as process:
            answers = _computed(process, column, out)
            if data:
                exporter.progress.stage(f"scoring the reference for {column.title}")
                answers.scorer = scorer or _fitting_scorer(
                    process, data.dataset, split, size, answers, out
                )
            if data and answers.scorer:
                # A transformer reads all its weights for each batch, however few its tokens.
                batched = bool(artifact.recipe and artifact.recipe.kind == "huggingface")
                batched &= data.dataset.preprocessing.takes == "text" and not scorer
                at_once = max(size, _TEXTS_AT_ONCE) if batched else size
                scoring = Scoring(split=split, batch_size=at_once, scorer=answers.scorer)
                answers.scored = _scored(process, scoring, out, batched)
        (out / "outputs.json").write_text(answers.model_dump_json(), encoding="utf-8")

    weights = artifact.recipe and artifact.recipe.weights
    given = [[b.model_dump(include={"inputs"}) for b in (g, *g.others)] for g in column.groups]
    scored = [part.model_dump(include={"inputs", "labels"}) for part in split.parts]
    content = exporter.by_content([artifact.content, weights and Path(weights), given, scored])
    key = [reference.name, content, column.plan, scorer and scorer.metric]
    # Nobody can know all that a user's metric depends on, so its scores are never kept.
    folder = exporter.entry("reference", key, build, kept=not isinstance(scorer, FunctionScorer))
    answers = _Answers.model_validate_json((folder / "outputs.json").read_bytes())
    column.random = answers.random
    if data and answers.scorer:
        column.scoring = Scoring(
            split=split,
            batch_size=size,
            scorer=scorer or answers.scorer,
            class_names=[names[0] for names in data.dataset.preprocessing.classes],
            expected=[tensor.within(folder) for tensor in answers.scored],
        )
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
    for _ in range(max(1, min(repeats, _MOST_REPEATS))):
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


def _given_scorer(model: Described, split: Split) -> AnyScorer | None:
    """Return the scorer that is known before the model has run, if there is one."""
    if not (model.spec.data and model.data and split.parts):
        return None
    if metric := model.spec.data.metric:
        reads = model.data.dataset.metric_files
        return FunctionScorer(metric=metric[1], file=metric[0], reads=reads)
    return model.spec.workload.scorer(model.folder, labelled=bool(split.parts[0].labels))


def _fitting_scorer(
    process: Process, dataset: Dataset, split: Split, size: int, answers: _Answers, out: Path
) -> AnyScorer | None:
    """Choose by the labels and the reference's outputs. None where no metric fits."""
    part = split.parts[0]
    outputs = first_batch(process, part.inputs, size)
    position = output_to_score([output.name for output in outputs])
    first, name = outputs[position], outputs[position].name
    seen = [batch[position].within(out) for group in answers.outputs for batch in group]
    by_sample = first.shape[:1] == [size] and first.dtype != "string"
    if part.labels and not by_sample:
        raise unscorable(name, first.shape, "has no row of numbers for each sample")
    if not by_sample:
        return None
    alike = [first, *(tensor for tensor in seen if tensor.shape == first.shape)]
    rows = np.concatenate([t.read() for t in alike[: 1 + _SAMPLED // max(1, first.row_size)]])
    if not part.labels:
        return scorer_without_labels(position, name, rows)
    scorer = scorer_for_labels(position, name, rows, part.labels.shape[1:])
    if scorer.classes:
        _check_labels(dataset, scorer.classes)
    return scorer


def _check_labels(dataset: Dataset, classes: int) -> None:
    folders = len(dataset.preprocessing.classes)
    if dataset.classes_by_order and folders != classes:
        raise InvalidError(
            f"the model has {classes} classes and no names for them, so {folders} folders cannot "
            "be matched by their order; add the missing ones, or name each by its class's number"
        )
    if (highest := dataset.highest_label) and highest[0] >= classes:
        known = f"the model's go from 0 to {classes - 1}"
        raise InvalidError(f"{highest[1]}: unknown label {highest[0]}; {known}")


def _scored(process: Process, scoring: Scoring, out: Path, any_batch: bool) -> list[Tensor]:
    try:
        answers = collect_answers(process, scoring, out, any_batch=any_batch)
    except CellError as error:
        custom_metric = isinstance(scoring.scorer, FunctionScorer)
        if custom_metric and error.status == "failed" and not error.external:
            raise InvalidError(f"cannot score the data: {error}", "data", "metric") from error
        raise
    return [tensor.replace(file=Path(tensor.file.name)) for tensor in answers]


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
