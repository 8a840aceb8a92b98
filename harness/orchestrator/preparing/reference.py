"""Compute the outputs that every cell of a column is checked against."""

import json
import shutil
from pathlib import Path

from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.work import Artifact, CellWork, Group, job_for, start_worker, tensors_in
from harness.protocol.format import Reference
from harness.protocol.runtime import CellSpec
from harness.registry import formats, resolve
from harness.system.hardware.machine import thread_limit
from harness.system.processes.process import OWN_PYTHON
from harness.system.stopped import StoppedError
from harness.tasks import Tensor


def compute_reference(
    exporter: Exporter, artifact: Artifact, groups: list[Group], timeout: float, title: str
) -> tuple[str, list[list[Tensor]]]:
    """Who computed it, and each group's outputs. The first runtime that loads the model does."""
    *preferred, last = formats()[artifact.format].references
    for reference in preferred:
        try:
            return _computed_by(reference, exporter, artifact, groups, timeout, title)
        except StoppedError as error:
            if error.failure.status not in ("unavailable", "unsupported"):
                raise
    return _computed_by(last, exporter, artifact, groups, timeout, title)


def _computed_by(
    reference: Reference,
    exporter: Exporter,
    artifact: Artifact,
    groups: list[Group],
    timeout: float,
    title: str,
) -> tuple[str, list[list[Tensor]]]:
    def build(out: Path) -> None:
        exporter.progress.stage(f"computing the reference for {title}")
        spec = CellSpec(threads=thread_limit(), options=reference.options)
        settings = resolve(reference.runtime, spec)
        cell = CellWork(
            target=Target(runtime=reference.runtime), settings=settings, artifact=artifact
        )
        job = job_for(cell, groups, Settings(runs=1))
        with start_worker(OWN_PYTHON, job, timeout) as process:
            process.wait_for("ready")
            process.send("finish")
            outputs = process.wait_for("result")["outputs"]
            for file in process.folder.glob("output-*"):
                shutil.move(file, out)
        (out / "outputs.json").write_text(json.dumps(outputs), encoding="ascii")

    weights = artifact.recipe and artifact.recipe.weights
    given = [group.model_dump(include={"inputs"}) for group in groups]
    key = [
        reference.name,
        artifact.content,
        exporter.by_content([weights and Path(weights), given]),
    ]
    folder = exporter.entry("reference", key, build)
    outputs = json.loads((folder / "outputs.json").read_bytes())
    return reference.name, [tensors_in(folder, group) for group in outputs]
