"""Compute the outputs that every cell of a column is checked against."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from harness.checking.check import unrepeatable
from harness.matrix import limits
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.launch import launchers_for
from harness.orchestrator.preparing.dataset import ModelData
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.metric import with_metric
from harness.orchestrator.scoring import run_scoring
from harness.orchestrator.work import (
    Artifact,
    CellWork,
    ColumnWork,
    Scoring,
    infer,
    job_for,
    start_worker,
    tensors_in,
)
from harness.protocol.format import Reference
from harness.protocol.runtime import CellSpec
from harness.registry import formats, resolve
from harness.system.hardware.machine import thread_limit, usable_cores
from harness.system.processes.process import Process
from harness.system.stopped import ExternalError, InvalidModelError, StoppedError
from harness.tasks import FindRankings, Rankings, Tensor

# Chance may repeat a small random output, so a quick model is run again several times.
_MOST_REPEATS = 16
_REPEATING_NS = 200_000_000
_TEXTS_AT_ONCE = 16
_SCORED = ("answers", "scores")


class _Answers(BaseModel):
    """By group: the outputs of the timed inputs, then those of the other batches."""

    outputs: list[list[list[Tensor]]]
    random: list[int]
    scoring: Scoring | None = None  # without its parts, which lie elsewhere in each run


def add_reference(
    exporter: Exporter, artifact: Artifact, work: ColumnWork, data: ModelData | None
) -> str:
    """Give each batch its outputs. Returns who computed them: the first that loads the model."""
    *preferred, last = formats()[artifact.format].references
    for reference in preferred:
        try:
            return _add(reference, exporter, artifact, work, data)
        except StoppedError as error:
            if error.failure.status not in ("unavailable", "unsupported"):
                raise
    return _add(last, exporter, artifact, work, data)


def _add(
    reference: Reference,
    exporter: Exporter,
    artifact: Artifact,
    work: ColumnWork,
    data: ModelData | None,
) -> str:
    def build(out: Path) -> None:
        exporter.progress.stage(f"computing the reference for {work.title}")
        spec = CellSpec(threads=thread_limit(), cores=usable_cores(), options=reference.options)
        settings = resolve(reference.runtime, spec)
        target = Target(runtime=reference.runtime, generate=work.generates)
        cell = CellWork(target=target, settings=settings, artifact=artifact)
        job = job_for(cell, work.groups, Settings(runs=1))
        launcher = launchers_for(target, exporter.cache, exporter.progress).trial
        with start_worker(launcher, job, work.settings.timeout) as process:
            answers = _computed(process, work, out)
            if data and work.scoring:
                exporter.progress.stage(f"scoring the reference for {work.title}")
                # A transformer reads all its weights for each batch, however few its tokens.
                batched = artifact.recipe and artifact.recipe.kind == "huggingface"
                batched = batched and data.dataset.preprocessing.takes == "text"
                answers.scoring = _scored(process, work, data, answers, out, bool(batched))
        (out / "outputs.json").write_text(answers.model_dump_json(), encoding="utf-8")

    weights = artifact.recipe and artifact.recipe.weights
    given = [[b.model_dump(include={"inputs"}) for b in (g, *g.others)] for g in work.groups]
    scored = work.scoring and work.scoring.model_dump()
    content = exporter.by_content([artifact.content, weights and Path(weights), given, scored])
    plan = artifact.model_dump(include={"generation"})
    folder = exporter.entry("reference", [reference.name, content, plan], build)
    answers = _Answers.model_validate_json((folder / "outputs.json").read_bytes())
    work.random = answers.random
    if work.scoring and answers.scoring:
        kept = {
            name: Tensor(name=name, dtype="uint8", shape=[], file=folder / f"{name}.bin")
            for name in _SCORED
        }
        given_now = work.scoring.model_dump(include={"function", "tokenizer"}) | {
            "parts": work.scoring.parts
        }
        work.scoring = answers.scoring.model_copy(update=kept | given_now)
    else:
        work.scoring = None
    for group, outputs in zip(work.groups, answers.outputs, strict=True):
        del group.others[len(outputs) - 1 :]
        for batch, tensors in zip([group, *group.others], outputs, strict=True):
            batch.reference = [each.within(folder) for each in tensors]
    _add_rankings(exporter, artifact, work, folder.name)
    return reference.name


def _computed(process: Process, work: ColumnWork, out: Path) -> _Answers:
    repeats = _REPEATING_NS // max(1, process.wait_for("ready")["cycle_ns"])
    process.send("finish")
    timed = [tensors_in(process.folder, each) for each in process.wait_for("result")["outputs"]]
    random: set[int] = set()
    for _ in range(max(1, min(repeats, _MOST_REPEATS))):
        for group, first in zip(work.groups, timed, strict=True):
            random |= unrepeatable(first, infer(process, group.inputs))
    outputs = []
    for number, (group, first) in enumerate(zip(work.groups, timed, strict=True)):
        size = sum(each.file.stat().st_size for each in first) * len(work.groups)
        room = max(1, limits.CHECKED_BYTES // max(1, size)) if len(random) < len(first) else 0
        outputs.append([_moved(first, out, f"{number}")])
        for place, batch in enumerate(group.others[:room]):
            outputs[-1].append(_moved(infer(process, batch.inputs), out, f"{number}-{place}"))
    return _Answers(outputs=outputs, random=sorted(random))


def _scored(
    process: Process, work: ColumnWork, data: ModelData, answers: _Answers, out: Path, batched: bool
) -> Scoring | None:
    """Its answers and scores stay in the cache, for the cells to be held against."""
    assert work.scoring
    parts, size = work.scoring.parts, work.scoring.batch_size
    first = [_first_rows(each, size, process.folder) for each in parts[0].inputs]
    more = [[t.within(out) for t in batch] for group in answers.outputs for batch in group]
    if not (scoring := with_metric(work.scoring, data.dataset, infer(process, first), more)):
        return None
    try:
        larger = {"batch_size": max(size, _TEXTS_AT_ONCE), "any_batch": True}
        run_scoring(
            process, scoring.model_copy(update=larger if batched and not work.generates else {})
        )
    except StoppedError as error:
        if scoring.function and error.failure.status == "failed" and error.failure.is_final:
            raise InvalidModelError(f"cannot score the data: {error}", "data", "metric") from error
        raise
    for name in _SCORED:
        shutil.move(process.folder / f"{name}.bin", out)
    return scoring.model_copy(update={"parts": [], "function": None, "tokenizer": None})


def _first_rows(tensor: Tensor, count: int, folder: Path) -> Tensor:
    """A batch that repeats the first sample."""
    with tensor.file.open("rb") as file:
        row = file.read(tensor.file.stat().st_size // tensor.shape[0])
    (folder / tensor.file.name).write_bytes(row * count)
    changes = {"shape": [count, *tensor.shape[1:]], "file": folder / tensor.file.name}
    return tensor.model_copy(update=changes)


def _moved(tensors: list[Tensor], out: Path, stem: str) -> list[Tensor]:
    names = [Path(f"output-{stem}.{number}.bin") for number in range(len(tensors))]
    for tensor, name in zip(tensors, names, strict=True):
        shutil.move(tensor.file, out / name)
    return [t.model_copy(update={"file": name}) for t, name in zip(tensors, names, strict=True)]


def _add_rankings(exporter: Exporter, artifact: Artifact, work: ColumnWork, content: str) -> None:
    """Only integer outputs can be the indices of a top-k or a sort."""
    batches = [batch for group in work.groups for batch in (group, *group.others)]
    integers = any("int" in each.dtype for each in batches[0].reference)
    if work.generates or not integers or not formats()[artifact.format].selections:
        return
    task = FindRankings(
        format=artifact.format, path=artifact.path, recipe=artifact.recipe, batches=batches
    )
    try:
        found, folder = exporter.cached(
            task, Rankings, f"looking for ties in {work.title}", content
        )
    except ExternalError:
        raise
    except StoppedError:
        return  # the indices are then compared as they are
    for batch, rankings in zip(batches, found.by_batch, strict=True):
        batch.rankings = [
            r.model_copy(update={"scores": r.scores.within(folder)}) for r in rankings
        ]
