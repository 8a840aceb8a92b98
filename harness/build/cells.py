"""Describe a cell as planned and as prepared. Its result is results.cells.Cell."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness import registry
from harness.build.requests import Preprocessing, Requests
from harness.build.workers import backend_fields
from harness.datamodel import DataModel
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.job import Model, Recipe, RuntimeSettings
from harness.protocol.workload import Plan, Workload
from harness.quality.scoring import Scoring
from harness.results.cell_settings import without_paths
from harness.results.records import CellKey, Failure, GroupInfo, Planned, TargetInfo, WorkloadRecord
from harness.system.stamps import Stamps
from harness.tasks.catalog import TaskSpec
from harness.tensors import Batch, Tensor


class PlannedCell(DataModel):
    """Describes a target on one device of a machine, for a model at one batch size."""

    key: CellKey
    target: Target
    info: TargetInfo
    settings: RuntimeSettings = {}  # as resolved, where there is no failure
    failure: Failure | None = None  # that is known before anything is prepared
    log: str = ""

    @property
    def precision(self) -> str:
        """Return the target's precision, or the model's own where that is lower."""
        return self.info.precision

    def record(self) -> Planned:
        settings = None if self.failure else without_paths(self.settings, self.target.options)
        return Planned(**self.key._asdict(), spec=self.info, settings=settings)


class Artifact(DataModel):
    """Describes the model in the form that one runtime loads."""

    format: str
    path: Path | None = None
    recipe: Recipe | None = None  # of a PyTorch module
    precision: str = "fp32"  # as stored
    dims: dict[str, int] = {}  # the file's free axes that are fixed before compiling
    fixed_batch: bool = False  # it was exported for this batch size alone
    content: str  # a digest of what it was made from
    calibrated: bool = False
    bits_per_weight: float | None = None  # of a converted decoder
    notes: list[str] = []


class PreparedCell(PlannedCell):
    artifact: Artifact
    tolerance: float | None = None  # None stands for the default of the precision that ran
    inputs: list[list[Tensor]] | None = None  # by group, for a single operator in a half type


class Group(Batch):
    """Holds the inputs that are timed at one shape."""

    info: GroupInfo
    others: list[Batch] = []  # every one of the user's rows that has this shape, to be checked


class Answering(DataModel):
    """Says how a deployment turns a sample into a model's inputs."""

    preprocessing: Preprocessing | None = None  # None where a sample is the inputs themselves
    files: list[Tensor] = []  # of the preprocessor, each named by its path in that folder
    own_tokenizer: str | None = None  # as in the Description
    task: TaskSpec | None = None  # as far as it is known before the model has run
    axes: dict[str, list[int | str]] = {}  # of the inputs that samples fill, with the batch first
    constants: dict[str, Any] = {}  # the inputs that have a `value`
    any_batch: bool = True  # the model's batch size is not fixed
    requests: Requests | None = None
    source_files: list[Path] = []  # the `files` of a factory


class PreparedColumn(DataModel):
    """Holds all that a machine needs to measure the cells of a model at one batch size."""

    machine: str
    model: str
    batch_size: int | None
    settings: Settings
    seed: int = 0  # of its random inputs and arrivals
    workload_name: str = "forward"
    plan: Plan = {}
    model_precision: str = "fp32"
    groups: list[Group] = []
    task: TaskSpec | None = None  # as fitted to the reference's outputs
    scoring: Scoring | None = None
    answering: Answering = Answering()
    unchecked: str | None = None  # why there is no reference
    random: list[int] = []  # the outputs that the reference itself does not repeat
    training: bool = False  # dropout is on
    screening: bool = False  # its figures only guide a search, and confirm nothing
    model_files: list[Path] = []
    sources: Stamps = {}  # the user's files, which trials read where they lie
    record: WorkloadRecord | None = None  # None where no cell can run
    cells: list[PreparedCell] = []

    @property
    def title(self) -> str:
        return f"{self.model}, batch {self.batch_size}" if self.batch_size else self.model

    @property
    def workload(self) -> Workload:
        return registry.workloads()[self.workload_name]

    @property
    def method(self) -> Settings:
        return self.workload.method(self.settings)

    def job(self, cell: PreparedCell, round: int = 0) -> dict[str, Any]:
        """Return the worker's `job.json`, on the machine that will run it."""
        artifact, load, method = cell.artifact, cell.target.load, self.method
        inputs = cell.inputs or [self.workload.timed_inputs(group) for group in self.groups]
        model = Model(
            path=str(artifact.path or ""),
            recipe=artifact.recipe,
            precision=artifact.precision,
            dims=artifact.dims,
            shapes=_shapes(inputs),
            **self.workload.model_fields(self.plan),
        )
        return {
            "task": "measure",
            **backend_fields(cell.target.runtime),
            "backend": cell.target.runtime_spec.backend_for(cell.settings),
            **({"client": self.workload.client} if self.workload.client else {}),
            "settings": cell.settings,
            "scenario": {
                "name": load.name,
                "driver": load.driver,
                "seed": f"{self.seed} {round}",
                "weights": [group.info.weight for group in self.groups],
                **self.workload.scenario_fields(method),
                **load.parameters(method, self.screening),
            },
            "mode": "full" if cell.target.served else method.mode,
            "runs": load.runs(method),
            "model": asdict(model),
            "groups": [[tensor.model_dump(mode="json") for tensor in group] for group in inputs],
        }


def _shapes(groups: list[list[Tensor]]) -> dict[str, list[int]]:
    """Return each input's shape, with -1 on the axes that differ between groups."""
    return {
        versions[0].name: [
            sizes[0] if len(set(sizes)) == 1 else -1
            for sizes in zip(*(tensor.shape for tensor in versions), strict=True)
        ]
        for versions in zip(*groups, strict=True)
    }
