"""A column, ready to measure: all that a machine needs, with nothing left to export."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.orchestrator.measuring.top_k import TopK
from harness.results.records import GroupInfo
from harness.system.hardware.machine import thread_limit
from harness.tasks import Tensor


class Artifact(BaseModel):
    """The model in the form that one runtime loads."""

    format: str  # torch, onnx, openvino or circle
    path: Path | None = None
    source: dict[str, Any] | None = None  # the recipe of a PyTorch model
    precision: str = "fp32"  # as stored
    dims: dict[str, int] = {}  # the file's free axes that are fixed before compiling
    fixed_batch: bool = False  # exported for this batch size alone
    content: str  # a digest of what it was made from
    notes: list[str] = []


class Group(BaseModel):
    info: GroupInfo
    inputs: list[Tensor]
    reference: list[Tensor] | None = None


class CellWork(BaseModel):
    target: Target
    artifact: Artifact
    precision: str  # its label: the target's, or the model's own where that is lower
    own_precision: bool = False  # the model came in that precision
    tolerance: float | None = None  # None: the default of the precision that ran
    inputs: list[list[Tensor]] | None = None  # by group, for a single operator in a half type


class ColumnWork(BaseModel):
    model: str
    batch_size: int | None
    settings: Settings
    groups: list[Group]
    unchecked: str | None = None  # why there is no reference
    top_k: TopK | None = None  # set where the model is that one operator
    cells: list[CellWork]

    @property
    def title(self) -> str:
        return f"{self.model}, batch {self.batch_size}" if self.batch_size else self.model


def job_for(cell: CellWork, groups: list[Group], settings: Settings) -> dict[str, Any]:
    """The worker's `job.json`, on the machine that will run it."""
    target = cell.target
    precision: str = target.precision or "fp32"
    if cell.own_precision and precision != "auto":
        # PyTorch would convert a module that is asked for at a lower precision.
        precision = "fp32" if target.runtime == "torch" else cell.precision
    inputs = cell.inputs or [group.inputs for group in groups]
    return {
        "task": "measure",
        "runtime": target.runtime,
        "device": target.kind,
        "index": target.device_index,
        "precision": precision,
        "threads": target.threads or thread_limit(),
        "concurrency": target.concurrency,
        "options": target.options,
        "mode": settings.mode,
        "runs": 1 if target.concurrency else settings.runs,
        "model": cell.artifact.model_dump(
            mode="json", include={"format", "path", "source", "precision"}, exclude_none=True
        ),
        "dims": cell.artifact.dims,
        "groups": [[each.model_dump(mode="json") for each in tensors] for tensors in inputs],
    }
