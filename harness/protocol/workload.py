"""A workload says what one request is. Any workload goes with any load."""

from typing import TYPE_CHECKING, Any, ClassVar

from harness.protocol.format import Format
from harness.protocol.runtime import EngineRuntime, Runtime
from harness.protocol.tensors import Array

if TYPE_CHECKING:
    from harness.build.cells import Group, PreparedColumn
    from harness.matrix.settings import Settings
    from harness.quality.outputs import Limits
    from harness.quality.records import Check
    from harness.results.cells import Cell
    from harness.results.figures import MeasuredRuns
    from harness.results.records import CellWarning, TargetInfo, Trial
    from harness.tensors import Tensor

Plan = dict[str, Any]  # a workload's own rules for one model, as its `describe` found them


class Workload:
    """Defines a request, by default one forward pass. A harness/workloads folder sets WORKLOAD."""

    name: ClassVar[str]  # of its folder
    key: ClassVar[str | None] = None  # of a model's entry that asks for it, and of a cell's `spec`
    client: ClassVar[str | None] = None  # its worker's side, as "module:Class"; see Job.client
    parts: ClassVar[tuple[str, ...]]  # the columns that its client may store for each request
    describe: ClassVar[str | None] = None  # describes a Hugging Face model in its own way
    # The model is run step by step through a Decoder, which takes inputs of any size. So one
    # export serves them all, nothing is calibrated, and only the timed inputs are checked.
    uses_decoder: ClassVar[bool] = False
    warms_up: ClassVar[bool] = True  # before a turn
    unused_settings: ClassVar[tuple[str, ...]] = ()

    def method(self, settings: "Settings") -> "Settings":
        """Return the settings, with the `runs` and `average_last` that hold for its requests."""
        return settings

    def explain(self, settings: "Settings") -> str:
        """Give a sentence for the report's method, where a request is not one run."""
        return ""

    def check_target(self, runtime: Runtime, host: str) -> None:
        """Raise UnsupportedError where the target cannot make these requests."""

    def why_not_run(self, runtime: Runtime, plan: Plan | None) -> str | None:
        """Say why a runtime cannot run such a model. `plan` is None until the model is read."""
        if isinstance(runtime, EngineRuntime):
            return f"{runtime.title} only generates; give the model `generate`"
        return None

    def scenario_fields(self, method: "Settings") -> dict[str, Any]:
        """Return what it adds to the job's `scenario`."""
        return {}

    def caller(self, column: "PreparedColumn", is_remote: bool) -> tuple[str, dict[str, Any]]:
        """Name its side in a worker that calls a server, with the settings that it needs."""
        return "harness.workloads.forward.caller:PredictCaller", {}

    def exporter(self, model_format: Format) -> str | None:
        return model_format.export

    def task(self, plan: Plan) -> str | None:
        """Name the task that its requests imply, or return None to read it from the model."""
        return None

    def preprocessor_settings(self, takes: str) -> dict[str, Any]:
        return {}

    def check_sample(self, plan: Plan, inputs: dict[str, Array]) -> None:
        """Raise InvalidError for a preprocessed sample that cannot be a request."""

    def model_fields(self, plan: Plan) -> dict[str, Any]:
        """Return what it adds to the job's `model`."""
        return {}

    def timed_inputs(self, group: "Group") -> "list[Tensor]":
        return group.inputs

    def check(
        self, plan: Plan, groups: "list[Group]", timed: "list[list[Tensor]]", limits: "Limits"
    ) -> "Check | None":
        """Check a trial's outputs in its own way, or return None for the usual one."""
        return None

    def warnings(self, plan: Plan, groups: "list[Group]") -> "list[CellWarning]":
        """Warn of what the reference's outputs show about the requests."""
        return []

    def trial_fields(
        self, parts: dict[str, list[int]], result: dict[str, Any], shares: list[float] | None
    ) -> dict[str, Any]:
        """Return its fields of the journal's Trial. `shares` are set where shapes are mixed."""
        raise NotImplementedError

    def trial_figures(self, measured: "MeasuredRuns") -> dict[str, Any]:
        """Return its fields of a TrialResult."""
        return {}

    def cell_figures(self, measured: "list[MeasuredRuns]", spec: "TargetInfo") -> dict[str, Any]:
        """Return its fields of a Cell."""
        return {}

    def with_ranks(self, column: "list[Cell]", alpha: float) -> "list[Cell]":
        """Rank a column's cells by the parts of their requests."""
        return column

    def notes(self, trial: "Trial") -> list[str]:
        return []

    def caveats(self, cell: "Cell") -> list[str]:
        """List what a recommendation of the cell must add."""
        return []
