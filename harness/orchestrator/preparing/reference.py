"""Compute the outputs that every cell of a column is checked against."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from harness.checking.check import unrepeatable
from harness.matrix import limits
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.work import (
    Artifact,
    CellWork,
    ColumnWork,
    infer,
    job_for,
    start_worker,
    tensors_in,
)
from harness.protocol.format import Reference
from harness.protocol.runtime import CellSpec
from harness.registry import formats, resolve
from harness.system.hardware.machine import thread_limit
from harness.system.processes.process import OWN_PYTHON, Process
from harness.system.stopped import ExternalError, StoppedError
from harness.tasks import FindRankings, Rankings, Tensor

# Chance may repeat a small random output, so a quick model is run again several times.
_MOST_REPEATS = 16
_REPEATING_NS = 200_000_000


class _Answers(BaseModel):
    """By group: the outputs of the timed inputs, then those of the other batches."""

    outputs: list[list[list[Tensor]]]
    random: list[int]


def add_reference(exporter: Exporter, artifact: Artifact, work: ColumnWork) -> str:
    """Give each batch its outputs. Returns who computed them: the first that loads the model."""
    *preferred, last = formats()[artifact.format].references
    for reference in preferred:
        try:
            return _add(reference, exporter, artifact, work)
        except StoppedError as error:
            if error.failure.status not in ("unavailable", "unsupported"):
                raise
    return _add(last, exporter, artifact, work)


def _add(reference: Reference, exporter: Exporter, artifact: Artifact, work: ColumnWork) -> str:
    def build(out: Path) -> None:
        exporter.progress.stage(f"computing the reference for {work.title}")
        spec = CellSpec(threads=thread_limit(), options=reference.options)
        settings = resolve(reference.runtime, spec)
        cell = CellWork(
            target=Target(runtime=reference.runtime), settings=settings, artifact=artifact
        )
        job = job_for(cell, work.groups, Settings(runs=1))
        with start_worker(OWN_PYTHON, job, work.settings.timeout) as process:
            answers = _computed(process, work, out)
        (out / "outputs.json").write_text(answers.model_dump_json(), encoding="utf-8")

    weights = artifact.recipe and artifact.recipe.weights
    given = [[b.model_dump(include={"inputs"}) for b in (g, *g.others)] for g in work.groups]
    content = exporter.by_content([artifact.content, weights and Path(weights), given])
    folder = exporter.entry("reference", [reference.name, content], build)
    answers = _Answers.model_validate_json((folder / "outputs.json").read_bytes())
    work.random = answers.random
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


def _moved(tensors: list[Tensor], out: Path, stem: str) -> list[Tensor]:
    names = [Path(f"output-{stem}.{number}.bin") for number in range(len(tensors))]
    for tensor, name in zip(tensors, names, strict=True):
        shutil.move(tensor.file, out / name)
    return [t.model_copy(update={"file": name}) for t, name in zip(tensors, names, strict=True)]


def _add_rankings(exporter: Exporter, artifact: Artifact, work: ColumnWork, content: str) -> None:
    """Only integer outputs can be the indices of a top-k or a sort."""
    batches = [batch for group in work.groups for batch in (group, *group.others)]
    integers = any("int" in each.dtype for each in batches[0].reference)
    if not integers or not formats()[artifact.format].selections:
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
