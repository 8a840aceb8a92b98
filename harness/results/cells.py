"""Define the typed results that are dumped as `results.json`. What is unknown is None."""

from collections.abc import Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal, TypeVar

from pydantic import Field

from harness.datamodel import DataModel, Interval
from harness.protocol.job import RuntimeSettings
from harness.protocol.load import Load
from harness.quality.records import TOLERANCES, Quality, Scores, Verdict
from harness.quality.verdict import is_exact, judge
from harness.results.records import (
    FORMAT,
    Actual,
    CellRecord,
    CellWarning,
    Gate,
    Machine,
    Search,
    Status,
    StoredSettings,
    TargetInfo,
    WorkloadRecord,
)
from harness.stats.drift import Fit

# Against the fastest cell of the column. "fastest" alone does not say that the lead is proven.
Standing = Literal["fastest", "tied", "undecided", "slower"]
_UNRANKED = ("overloaded", "failed_requests", "less_work")  # codes of warnings


class Run(DataModel, frozen=True):
    """Describes one `harness run`, including any resumptions."""

    id: str
    harness: str
    started: str
    command: str
    matrix: str
    settings: StoredSettings


class TrialResult(DataModel, frozen=True):
    """Holds one process's results. With G shapes, sample i belongs to shape i % G."""

    id: str
    round: int
    block: str | None  # shared by the trials that were interleaved
    pid: int
    mean_ms: float
    kept: int  # how many of the last samples count
    samples_ns: list[int]
    extra_ns: list[int] = []  # further runs, which count in `adjusted_ms` and not in `mean_ms`
    extended_ms: float | None = None  # the mean of those and the measured ones
    paired_ms: list[float] = Field([], exclude=True, repr=False)  # both; emptied once `fits` is set
    disturbed: bool = False  # by other programs
    requests_per_s: float | None
    generation: dict[str, float] = {}  # its own ttft_ms, tpot_ms, tokens_per_s and so on
    phases_ms: dict[str, float | None]
    cold_start_ms: float | None
    rss_bytes: dict[str, int | None]  # as measured: baseline, load, prepare, execute, peak
    device_memory_bytes: int | None
    on_cpu: bool = Field(True, exclude=True, repr=False)
    log: str | None


class Shape(DataModel, frozen=True):
    """Holds the figure of one group of `data_shapes`, or of one image size."""

    dims: dict[str, int]
    weight: float
    mean_ms: float
    interval_ms: Interval | None


class Generation(DataModel, frozen=True):
    """Holds the timings of the parts of a generation request. Intervals are 95%."""

    route: str  # what was measured, in words
    new_tokens: float  # of a request's longest sequence, on average
    ttft_ms: float  # to the first token
    ttft_interval_ms: Interval | None
    tpot_ms: float | None  # for each further token
    tpot_interval_ms: Interval | None
    ttft_percentiles_ms: dict[str, float] = {}  # p50, and the others that have enough requests
    tpot_percentiles_ms: dict[str, float] = {}
    tokens_per_s: float  # of the whole batch, over the whole request; under load, of all clients
    tokens_per_s_interval: Interval | None
    real_time_factor: float | None  # seconds of work for each second of sound
    real_time_factor_interval: Interval | None
    agreement: float | None  # the share of steps that choose the reference's next token
    ranks: dict[str, int | None] = {}  # in the column, by ttft_ms, tpot_ms and tokens_per_s


class Cell(CellRecord):
    """Holds the result of a model, a batch size and a target, on one machine."""

    matrix_model: str = ""  # `model` is this, numbered where runs meant different things by it
    run: str  # a Run's id
    spec: TargetInfo
    settings: RuntimeSettings | None = None  # as resolved, in the runtime's own terms

    status: Status
    reason: str | None = None
    phase: str | None = None
    remedy: str | None = None
    log: str | None = None

    mean_ms: float | None = None
    interval_ms: Interval | None = None
    adjusted_ms: float | None = None  # the latency with the machine's drift taken out
    adjusted_interval_ms: Interval | None = None
    fits: dict[str, Fit] = Field({}, repr=False)  # each objective without drift, by name
    median_ms: float | None = None
    min_ms: float | None = None
    stdev_ms: float | None = None
    percentiles_ms: dict[str, float] = {}  # p50, p90, p95, p99: those with enough samples
    percentile_intervals_ms: dict[str, Interval] = {}
    items_per_s: float | None = None
    items_per_s_interval: Interval | None = None
    gflop_per_s: float | None = None
    gb_per_s: float | None = None
    achieved_rate: float | None = None  # of paced requests, a second
    capacity_per_s: float | None = None
    capacity_interval: Interval | None = None
    goodput_per_s: float | None = None  # the requests that meet `max_ttft` and `max_tpot`
    cpu_ms: float | None = None  # of all threads, for each paced request
    # Of requests over HTTP. The parts of a served latency are preprocess, queue, model and other.
    served_ms: dict[str, float] = {}
    mean_batch: float | None = None  # the requests that shared a request's batch, with itself
    failed_requests: int | None = None
    client_cpu_ms: float | None = None  # of our own client, for each request
    cost_per_million: float | None = None  # requests, where the machine has an hourly cost

    # Among the column's `ok` cells of an equal load, by that load's metric.
    rank: int | None = None
    standing: Standing | None = None
    ratio: float | None = None  # to the fastest, so at least 1
    ratio_interval: Interval | None = None
    has_rivals: bool = False

    error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    tolerance: float | None = None
    checked_rows: int | None = None  # of the user's own data
    worst_batch_error: float | None = None
    unscored_error: float | None = None  # of the outputs that `quality` does not speak for
    output_shapes: list[list[int]] | None = None
    quality: Quality | None = None
    lower_precision: str | None = None  # its precision, where that is below the model's own
    ruled_out: str | None = None  # why its quality keeps it from being recommended
    recommended: bool = False
    # As the journal has them, for `compare`.
    scores: Scores | None = Field(None, exclude=True, repr=False)
    scores_against_old: Scores | None = Field(None, exclude=True, repr=False)
    generation: Generation | None = None
    bits_per_weight: float | None = None  # of a converted decoder, with its scales

    # Means over the trials.
    execute_ms: float | None = None
    io_ms: float | None = None
    phases_ms: dict[str, float | None] = {}  # import, load, prepare, first_run
    combined: list[str] = []  # as in the journal's Trial
    cold_start_ms: float | None = None
    net_rss_bytes: dict[str, int | None] = {}  # load, prepare, execute, peak, less the baseline
    peak_rss_bytes: int | None = None  # of the whole process
    device_memory_bytes: int | None = None

    actual: Actual = Actual()
    warnings: list[CellWarning] = []
    notes: list[str] = []
    shapes: list[Shape] = []  # empty where there is one shape
    trials: list[TrialResult] = []

    @property
    def overloaded(self) -> str | None:
        """Say why the cell cannot sustain its rate, or return None if it can."""
        return next(
            (warning.message for warning in self.warnings if warning.code == "overloaded"), None
        )

    @property
    def unranked(self) -> str | None:
        """Say why its figure cannot be held against others, or return None if it can."""
        reasons = (f"{w.code}: {w.message}" for w in self.warnings if w.code in _UNRANKED)
        return next(reasons, None)

    @property
    def speed_fit(self) -> Fit:
        return speed_fit(self.fits)

    @property
    def is_valid(self) -> bool:
        """Say whether the cell can be ranked and recommended."""
        return self.status == "ok" and not self.unranked

    @property
    def is_exact(self) -> bool:
        return is_exact(self.error, self.tolerance, self.spec.precision, self.lower_precision)

    def verdict(self, max_drop: float) -> Verdict:
        """Say whether it keeps the model's quality."""
        if self.status == "mismatch":
            return Verdict("lost", str(self.reason))
        if self.spec.url and self.error:
            differs = f"its text leaves the reference's at {self.error:.1%} of tokens"
            return Verdict("unproven", f"{differs}, and its API gives no more to judge it by")
        unscored = self.quality and self.quality.unscored_error  # release 0.2 left it unchecked
        if unscored and self.tolerance is None and unscored > _tolerance_of(self):
            reason = f"its error is {unscored:.2g}, and these results do not say in which output"
            return Verdict("unproven", reason)
        return judge(self.quality, self.is_exact, max_drop)

    def judged(self, max_drop: float, required: bool) -> "Cell":
        """Return it with its verdict. Unless `required`, a cell with no scores is not ruled out."""
        name, reason = self.verdict(max_drop)
        quality = self.quality and self.quality.replace(verdict=name, reason=reason)
        ruled_out = self.trials and name != "kept" and (required or quality)
        return self.replace(quality=quality, ruled_out=reason if ruled_out else None)


def speed_fit(fits: dict[str, Fit]) -> Fit:
    """Return what ranks a cell: its latency or, under load, the time between its answers."""
    return fits.get("throughput") or fits["latency"]


def _tolerance_of(cell: Cell) -> float:
    return TOLERANCES.get(cell.lower_precision or cell.spec.precision, TOLERANCES["fp16"])


@dataclass(frozen=True)
class Column:
    """Holds the cells that are ranked against each other, including those that failed."""

    machine: str
    model: str
    batch_size: int | None
    load: Load
    cells: list[Cell]

    @property
    def fastest(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.standing == "fastest"), None)

    @property
    def best(self) -> Cell | None:
        """Return the recommended cell, or else the fastest that keeps the quality."""
        kept = (cell for cell in self.cells if cell.ratio and not cell.ruled_out)
        return min(kept, key=lambda cell: (not cell.recommended, cell.ratio), default=None)


class Recommendation(CellRecord):
    """Names the target to deploy, for one column."""

    concurrency: int | None = None
    rate: float | Literal["max"] | None = None
    served: bool = False
    within: float | None  # how much slower than the fastest it can be; None from a single trial
    settled: bool  # that is inside `close_enough`, and nothing disturbed the column
    reason: str
    as_good: list[str] = []  # the other targets whose ratio to it is inside `close_enough`
    exact_target: str | None = None  # the best in the model's own precision, where it is lower
    unproven_target: str | None = None  # a faster one, whose quality is not shown to be enough
    baseline: str | None = None  # the model as plain PyTorch, or in `tune` as it was given
    gain: float | None = None  # the baseline's cost over the target's


class Results(DataModel, frozen=True):
    format: int = FORMAT
    runs: list[Run]
    machines: list[Machine]
    workloads: list[WorkloadRecord]
    cells: list[Cell]
    recommendations: list[Recommendation] = []
    searches: list[Search] = []  # one for each model that `tune` worked on
    gate: Gate | None = None  # set where `compare` measured an old and a new model

    def cell(
        self,
        model: str | None = None,
        batch_size: int | None = None,
        target: str | None = None,
        machine: str | None = None,
    ) -> Cell:
        """Return the one cell that matches the arguments."""
        matches = [
            cell
            for cell in self.cells
            if model in (None, cell.model)
            and batch_size in (None, cell.batch_size)
            and target in (None, cell.target)
            and (machine is None or machine in (cell.machine, self.machine_of(cell).name))
        ]
        if len(matches) != 1:
            raise LookupError(f"{len(matches)} cells fit {model=}, {batch_size=}, {target=}")
        return matches[0]

    def _repr_html_(self) -> str:
        """Show the grid in a notebook."""
        return str(resolve_name("harness.report.page:fragment")(self))

    def __str__(self) -> str:
        """Return the grid and the recommendation, as the command prints them."""
        return str(resolve_name("harness.report.screen:as_text")(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def columns(self) -> list[Column]:
        return columns_of(self.cells)

    def machine_of(self, cell: Cell | Column | Recommendation) -> Machine:
        return next(machine for machine in self.machines if machine.id == cell.machine)

    def run_of(self, cell: Cell) -> Run:
        return next(run for run in self.runs if run.id == cell.run)

    def workload_of(self, cell: Cell | Column | Recommendation) -> WorkloadRecord | None:
        """Return what the cell was given to run, or None if its column was never prepared."""
        wanted = cell.machine, cell.model, cell.batch_size
        return next(
            (
                workload
                for workload in self.workloads
                if (workload.machine, workload.model, workload.batch_size) == wanted
            ),
            None,
        )

    def of_search(self, search: Search) -> "Results":
        """Keep only the finalists of one search."""
        return self.replace(cells=by_model(self.cells).get((search.machine, search.model), []))

    def baseline_of(self, search: Search) -> Cell | None:
        """Return the model as it was given to a search, if it was measured."""
        measured = (cell for cell in self.of_search(search).cells if cell.trials)
        return next((c for c in measured if (c.batch_size, c.target) == search.baseline), None)

    def exit_code(self, strict: bool = False) -> int:
        """Return the exit code of the command that measured these results."""
        return exit_code({cell.status for cell in self.cells}, strict)


def exit_code(statuses: set[Status], strict: bool) -> int:
    """Return the exit code, which is 0 if some cell is `ok` and no other went wrong."""
    harmless = {"ok", "skipped"} if strict else {"ok", "skipped", "unavailable", "unsupported"}
    return 0 if "ok" in statuses and statuses <= harmless else 1


_OfModel = TypeVar("_OfModel", Cell, WorkloadRecord, Recommendation)


def by_model(records: Iterable[_OfModel]) -> dict[tuple[str, str], list[_OfModel]]:
    """Group records by machine id and model, in order of first appearance."""
    grouped: dict[tuple[str, str], list[_OfModel]] = {}
    for record in records:
        grouped.setdefault((record.machine, record.model), []).append(record)
    return grouped


def columns_of(cells: Iterable[Cell]) -> list[Column]:
    """Group cells into columns, in order of first appearance."""
    grouped: dict[tuple[str, str, int | None, Load], list[Cell]] = {}
    for cell in cells:
        key = cell.machine, cell.model, cell.batch_size, cell.spec.load
        grouped.setdefault(key, []).append(cell)
    return [Column(*key, members) for key, members in grouped.items()]


def work_of(results: Results, cell: Cell) -> object:
    """Return a key that is equal for equal work on any machine, or None if never prepared."""
    workload, mode = results.workload_of(cell), results.run_of(cell).settings.mode
    return workload and (workload.identity, repr(workload.groups), mode)
