"""A column, ready to measure: all that a machine needs, with nothing left to export."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness import registry
from harness.datamodel import DataModel
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.failures import UnavailableError
from harness.protocol.job import FORCED, GenerationPlan, Model, Recipe, RuntimeSettings
from harness.quality.scoring import Scoring
from harness.results.records import GroupInfo
from harness.system.processes.process import Launcher, Process
from harness.system.stamps import Stamps
from harness.tensors import Batch, Tensor


class Artifact(DataModel):
    """The model in the form that one runtime loads."""

    format: str
    path: Path | None = None
    recipe: Recipe | None = None  # of a PyTorch module
    precision: str = "fp32"  # as stored
    dims: dict[str, int] = {}  # the file's free axes that are fixed before compiling
    fixed_batch: bool = False  # exported for this batch size alone
    content: str  # a digest of what it was made from
    calibrated: bool = False
    generation: GenerationPlan | None = None
    notes: list[str] = []


class Group(Batch):
    """The inputs that are timed at one shape."""

    info: GroupInfo
    others: list[Batch] = []  # every one of the user's rows that has this shape, to be checked


class ResolvedTarget(DataModel):
    """A target on one device, with its settings for one model."""

    target: Target
    settings: RuntimeSettings
    precision: str = "fp32"  # its label: the target's, or the model's own where that is lower


class CellWork(ResolvedTarget):
    artifact: Artifact
    own_precision: bool = False  # the model came in that precision
    tolerance: float | None = None  # None: the default of the precision that ran
    inputs: list[list[Tensor]] | None = None  # by group, for a single operator in a half type


class ColumnWork(DataModel):
    model: str
    batch_size: int | None
    settings: Settings
    seed: int = 0  # of its random inputs and arrivals
    groups: list[Group]
    scoring: Scoring | None = None
    unchecked: str | None = None  # why there is no reference
    random: list[int] = []  # the outputs that the reference itself does not repeat
    training: bool = False  # dropout is on
    generates: bool = False
    profiled: bool = False
    sources: Stamps = {}  # the user's files, which trials read as they lie
    cells: list[CellWork]

    @property
    def title(self) -> str:
        return f"{self.model}, batch {self.batch_size}" if self.batch_size else self.model


def job_for(
    cell: CellWork, groups: list[Group], settings: Settings, seed: str = ""
) -> dict[str, Any]:
    """The worker's `job.json`, on the machine that will run it. `seed` is of its traffic."""
    artifact, scenario = cell.artifact, cell.target.scenario
    inputs = cell.inputs or [group.inputs for group in groups]
    if artifact.generation:  # so that every cell does the same work, whatever it would choose
        named = {"name": FORCED}
        inputs = [g.inputs + [t.replace(**named) for t in g.reference[:1]] for g in groups]
    path = str(artifact.path or "")
    model = Model(
        path,
        artifact.recipe,
        artifact.precision,
        artifact.dims,
        _shapes(inputs),
        artifact.generation,
    )
    return {
        "task": "measure",
        **backend_fields(cell.target.runtime),
        "backend": cell.target.runtime_spec.backend_for(cell.settings),
        "settings": cell.settings,
        "scenario": {
            "name": scenario.name,
            "driver": scenario.driver,
            "seed": seed,
            "weights": [group.info.weight for group in groups],
            **scenario.parameters(settings),
        },
        "mode": settings.mode,
        "runs": scenario.runs(settings),
        "model": asdict(model),
        "groups": [[each.model_dump(mode="json") for each in tensors] for tensors in inputs],
    }


def backend_fields(name: str) -> dict[str, Any]:
    """The part of a job that leads a worker to a runtime's backend."""
    runtime = registry.runtime(name)
    if isinstance(runtime, registry.BrokenRuntime):
        raise UnavailableError(runtime.problem, remedy="repair or reinstall the plug-in")
    mount = registry.mount(runtime.backend)
    return {"runtime": name, "package": runtime.package, "backend": runtime.backend, "mount": mount}


def start_worker(launcher: Launcher, job: dict[str, Any], timeout: float) -> Process:
    """With the variables of the job's settings."""
    return Process(launcher.with_environment(job["settings"]["environment"]), job, timeout)


def tensors_in(folder: Path, described: list[dict[str, object]]) -> list[Tensor]:
    """The outputs that a worker wrote into its folder."""
    return [Tensor.model_validate(each).within(folder) for each in described]


def infer(process: Process, inputs: list[Tensor]) -> list[Tensor]:
    """One untimed run in a worker that has sent its result. The next overwrites these outputs."""
    described = [each.model_dump(mode="json") for each in inputs]
    (process.folder / "batch.json").write_text(json.dumps(described), encoding="ascii")
    return tensors_in(process.folder, process.ask("infer", "outputs")["outputs"])


def _shapes(groups: list[list[Tensor]]) -> dict[str, list[int]]:
    """Each input's shape, with -1 on the axes that differ between groups."""
    return {
        versions[0].name: [
            sizes[0] if len(set(sizes)) == 1 else -1
            for sizes in zip(*(tensor.shape for tensor in versions), strict=True)
        ]
        for versions in zip(*groups, strict=True)
    }
