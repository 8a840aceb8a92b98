"""Define the contents of `profile.json` and of trace files. Times and costs are per run."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from harness.datamodel import DataModel
from harness.errors import BadInputError
from harness.results.cells import exit_code
from harness.results.recording import Span
from harness.results.records import Actual, CellWarning, Machine, Status

NAME = "profile.json"

Family = Literal[
    "convolution", "depthwise convolution", "matrix product", "normalisation", "activation",
    "elementwise", "pooling", "layout change", "other",
]  # fmt: skip

# The parts of a run that lie outside its operators, in order, with their titles.
OUTSIDE = {
    "setup": "set-up of the run",
    "between_operators": "between operators",
    "allocate_memory": "allocating memory",
    "release_memory": "releasing memory",
    "fetch_outputs": "fetching outputs",
    "release_outputs": "releasing outputs",
}


class Figures(DataModel):
    count: float  # calls in one run
    mean_ms: float  # of all those calls together
    share: float  # of the profiled run
    flops: int | None = None  # a multiply-add is 2
    bytes_read: int | None = None  # parameters included
    bytes_written: int | None = None
    param_bytes: int | None = None
    gflop_per_s: float | None = None
    gb_per_s: float | None = None


class Op(Figures):
    name: str
    type: str  # the runtime's own word
    family: Family
    fused: list[str] = []  # what the runtime merged into this node
    device: str | None = None
    kernel: str | None = None
    input_shapes: list[list[int] | None] = []
    output_shapes: list[list[int] | None] = []


class Total(Figures):
    """Sums several operators. Costs include only the operators whose cost is known."""

    name: str  # the type or the family
    device: str | None = None
    fused_count: int = 0  # how many of them are fused nodes
    flops_coverage: float | None = None  # the share of their time that `flops` covers
    bytes_coverage: float | None = None


class ProfiledCell(DataModel):
    model: str
    batch_size: int | None
    target: str
    runtime: str | None = None
    status: Status
    reason: str | None = None
    remedy: str | None = None
    log: str | None = None  # relative to the folder, as `trace` is
    actual: Actual | None = None
    runs: int | None = None  # excluding warm-up
    warmup_runs: int | None = None
    run_ms: float | None = None  # `total.mean_ms` and `outside_ms` add up to it
    unprofiled_ms: float | None = None
    slowdown: float | None = None  # with the profiler, as a multiple of without
    startup_ms: dict[str, float | None] = {}  # once per process: import, load, prepare, first_run
    outside_ms: dict[str, float | None] = {}  # by the keys of OUTSIDE; None is "not exposed"
    total: Total | None = None
    families: list[Total] = []  # slowest first, as are the types
    types: list[Total] = []
    ops: list[Op] = []  # in the order of execution
    cut_short: bool = False
    warnings: list[CellWarning] = []
    notes: list[str] = []
    trace: str | None = None
    spans: list[Span] = Field([], exclude=True)  # what goes into that file


class Profile(DataModel):
    format: Literal[1] = 1
    harness: str
    machine: Machine
    mode: str
    cells: list[ProfiledCell]

    def columns(self) -> list[list[ProfiledCell]]:
        """Group the cells by model and batch size."""
        grouped: dict[tuple[str, int | None], list[ProfiledCell]] = {}
        for cell in self.cells:
            grouped.setdefault((cell.model, cell.batch_size), []).append(cell)
        return list(grouped.values())

    def exit_code(self, strict: bool = False) -> int:
        return exit_code({cell.status for cell in self.cells}, strict)


def read(folder: Path) -> Profile:
    file = folder / NAME
    try:
        return Profile.model_validate_json(file.read_bytes())
    except OSError as error:
        raise BadInputError(f"{file}: {error.strerror}; `harness profile` writes it") from None
    except ValidationError:
        raise BadInputError(f"{file}: is not a profile that this version can read") from None


def trace_json(title: str, spans: list[Span]) -> str:
    """Format spans in the Trace Event format, which Perfetto opens."""
    origin = min(span.start_ns for span in spans)
    place = {"pid": 1, "tid": 1}
    events: list[object] = [{"ph": "M", "name": "process_name", "args": {"name": title}, **place}]
    events += [
        {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "ts": (span.start_ns - origin) / 1e3,
            "dur": span.duration_ns / 1e3,
            **place,
        }
        for span in spans
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
