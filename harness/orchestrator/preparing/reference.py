"""Compute the outputs that every cell of a column is checked against."""

import json
import shutil
from pathlib import Path

from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.work import Artifact, CellWork, Group, job_for
from harness.system.processes.process import OWN_PYTHON, Process
from harness.system.stopped import StoppedError
from harness.tasks import Tensor

_OPENVINO = Target(runtime="openvino", name="OpenVINO on the CPU")
_REFERENCES = {
    "torch": [Target(runtime="torch", name="PyTorch on the CPU")],
    "onnx": [
        Target(
            runtime="ort",
            options={"optimization_level": "disable"},
            name="ONNX Runtime on the CPU, unoptimised",
        ),
        _OPENVINO,
    ],
    "openvino": [_OPENVINO],
    "circle": [Target(runtime="onert", name="onert on the CPU")],
}


def compute_reference(
    exporter: Exporter, artifact: Artifact, groups: list[Group], timeout: float, title: str
) -> tuple[str, list[list[Tensor]]]:
    """Who computed it, and each group's outputs. The first runtime that loads the model does."""
    *preferred, last = _REFERENCES[artifact.format]
    for target in preferred:
        try:
            return _computed_by(target, exporter, artifact, groups, timeout, title)
        except StoppedError as error:
            if error.failure.status not in ("unavailable", "unsupported"):
                raise
    return _computed_by(last, exporter, artifact, groups, timeout, title)


def _computed_by(
    target: Target,
    exporter: Exporter,
    artifact: Artifact,
    groups: list[Group],
    timeout: float,
    title: str,
) -> tuple[str, list[list[Tensor]]]:
    def build(out: Path) -> None:
        exporter.progress.stage(f"computing the reference for {title}")
        cell = CellWork(target=target, artifact=artifact, precision="fp32")
        job = job_for(cell, groups, Settings(runs=1))
        with Process(OWN_PYTHON, job, timeout) as process:
            process.wait_for("ready")
            process.send("finish")
            outputs = process.wait_for("result")["outputs"]
            for file in process.folder.glob("output-*"):
                shutil.move(file, out)
        (out / "outputs.json").write_text(json.dumps(outputs), encoding="ascii")

    weights = (artifact.source or {}).get("weights")
    given = [group.model_dump(include={"inputs"}) for group in groups]
    key = [target.label, artifact.content, exporter.by_content([weights and Path(weights), given])]
    folder = exporter.entry("reference", key, build)
    outputs = json.loads((folder / "outputs.json").read_bytes())
    return target.label, [tensors_in(folder, group) for group in outputs]


def tensors_in(folder: Path, described: list[dict[str, object]]) -> list[Tensor]:
    return [
        Tensor.model_validate({**each, "file": folder / str(each["file"])}) for each in described
    ]
