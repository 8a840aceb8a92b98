"""Define the journal's records, which hold facts as measured and no statistics."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from harness import registry
from harness.datamodel import DataModel
from harness.matrix.settings import Settings
from harness.protocol.failures import CellError
from harness.protocol.job import RuntimeSettings
from harness.protocol.load import Load
from harness.protocol.workload import Workload
from harness.quality.records import Check, Scores
from harness.results.recording import Recording
from harness.tasks.catalog import TaskSpec

FORMAT = 1
FORMAT_WITH_SEARCHES = 2  # the same, with SearchRecord, which earlier releases cannot read

Status = Literal[
    "ok", "mismatch", "unavailable", "unsupported", "skipped",
    "failed", "crashed", "timeout", "out_of_memory",
]  # fmt: skip
Outcome = Literal["eligible", "inaccurate", "unproven", "over_budget", "failed", "unavailable"]


class Frozen(DataModel):
    """Ignores unknown fields, since a later release may have written them."""

    model_config = ConfigDict(frozen=True)


class StoredSettings(Settings):
    """Holds a matrix's settings in the journal, where a later release may add to them."""

    model_config = ConfigDict(extra="ignore", from_attributes=True)


class CellWarning(Frozen):
    """Tells the reader of a figure about something that may affect it."""

    code: str
    message: str
    remedy: str
    # Where the message holds a measured figure: the message with {} in its place, and the figure.
    template: str | None = None
    figure: str | None = None


class Failure(Frozen):
    """Says why a cell has no figure."""

    status: Status
    reason: str
    phase: str | None = None
    remedy: str | None = None
    log: str | None = None  # relative to the results folder
    external: bool = False  # the machine's state caused it, not the model or the runtime

    @classmethod
    def of(cls, error: CellError) -> "Failure":
        names = ("status", "reason", "phase", "remedy", "external")
        return cls.model_validate({name: getattr(error, name) for name in names})

    @property
    def is_final(self) -> bool:
        """Say whether `--resume` leaves the cell as it is."""
        passing = self.status == "out_of_memory" or self.phase in ("fleet", "build")
        return not (self.external or passing)


class Gpu(Frozen):
    name: str
    driver: str | None = None
    memory_bytes: int | None = None


class Machine(Frozen):
    id: str  # stable for one machine, and tells nothing about it
    name: str
    cpu: str
    cores: int | None  # physical
    usable_cpus: int  # logical, after affinity and cgroups
    memory_bytes: int
    gpus: list[Gpu]
    os: str
    python: str
    hourly_cost: float | None = None  # in the user's currency

    @property
    def hardware(self) -> tuple[object, ...]:
        return self.cpu, self.cores, self.usable_cpus, *(gpu.name for gpu in self.gpus)

    @property
    def kind(self) -> tuple[object, ...]:
        """Return a key that is equal for identical machines, whose memory may differ a little."""
        return *self.hardware, round(self.memory_bytes / 2**30), *self.gpus, self.os, self.python


class TargetInfo(Frozen):
    """Records what a cell asked for."""

    runtime: str
    device: str  # with its index, where it has one
    device_name: str | None = None
    host: str = "python"
    precision: str = "fp32"  # the file's own, where that is quantised or fp16
    threads: int | None = None
    concurrency: int | None = None
    rate: float | Literal["max"] | None = None
    max_p99: float | None = None  # in milliseconds, as are the next two
    max_ttft: float | None = None
    max_tpot: float | None = None
    served: bool = False
    workers: int | None = None
    max_batch: int | None = None
    batch_wait: float | None = None  # in milliseconds
    url: str | None = None  # of a remote server
    generate: bool = False
    options: dict[str, Any] = {}
    packages: list[str] = []
    package_sources: dict[str, str] = {}  # with an `index`: the one that each of those came from
    version: str | None = None  # of the runtime, as probed
    installed_bytes: int | None = None  # of the runtime's packages
    runtime_title: str | None = None  # for a reader that lacks the plug-in

    @property
    def title(self) -> str:
        return self.runtime_title or registry.runtime(self.runtime).title

    @property
    def on_cpu(self) -> bool:
        runtime = registry.runtimes().get(self.runtime)  # a reader may lack the plug-in
        return self.device in (runtime.cpu_devices if runtime else ["cpu"])

    @property
    def load(self) -> Load:
        return registry.load_of(self)

    @property
    def workload(self) -> Workload:
        return registry.workload_of(self)


class Actual(Frozen):
    """Records what the runtime says that it used."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    host: str | None = None
    version: str | None = None
    device_name: str | None = None
    compute_precision: str | None = None  # differs from `precision` for a low-precision file
    default_precision: str | None = None  # what the runtime would have chosen by itself
    cpu_operators: dict[str, int] = {}  # by type: those that an accelerator left on the CPU
    undelegated: dict[str, int] | None = None  # by type: the operators outside its delegate
    cache_precision: str | None = None  # of a generation's keys and values
    instruction_sets: list[str] | None = None  # that its CPU library was compiled for
    unused_instruction_sets: list[str] = []  # that the CPU has too


class InputInfo(Frozen):
    name: str
    dtype: str
    shape: list[int | str]  # names stand for the axes that differ between groups
    origin: str


class GroupInfo(Frozen):
    dims: dict[str, int]  # what sets this group apart; empty where it is the only one
    weight: float = 1.0
    items: int = 1  # its batch size


class Pacing(Frozen):
    """Records the facts of a trial of paced requests, apart from their latencies."""

    achieved_rate: float
    service_ms: float  # a request's mean time without its wait
    cpu_ms: float | None  # of all threads, for each request; unknown of a remote server
    overloaded: bool  # with `rate: max`: no rate met the limit
    workers: int | None = None  # the requests that could be in flight


class Calls(Frozen):
    """Records the facts of a trial whose requests went over HTTP."""

    requests: int
    failed: int = 0  # each is stored as slow as the slowest that was answered, or slower
    first_failure: str | None = None
    client_cpu_ms: float  # for each request
    client_busy: float  # the share of the time in which the client computed
    lateness_ms: float = 0  # p99 of how long after it was due a request was sent
    # Means of what our own server tells: preprocess, queue and model in ms, and a batch's size.
    reported: dict[str, float] = {}
    # Of a generation, as shares: of the tokens asked for, and of the prompts' own tokens.
    tokens_made: float = 1
    prompt_tokens_read: float | None = None
    prompt_tokens_cached: float | None = None

    @property
    def did_less(self) -> bool:
        """Say whether the server did less work than the other cells, and so has no rank."""
        return self.tokens_made < 0.98 or (self.prompt_tokens_cached or 0) > 0.5


class Generated(Frozen):
    """Records a generation trial's details. Each list is in the order of the trial's samples."""

    first_token_ns: list[int]
    steps: list[int]  # the new tokens of the longest sequence
    tokens: list[int]  # of the whole batch
    audio_seconds: list[float] | None = None  # of the whole batch, by group
    route: str
    streamed: bool = True  # or else its tokens all came at the end


class CellKey(NamedTuple):
    """Identifies a cell, from its plan to its result."""

    machine: str  # its id
    model: str
    batch_size: int | None  # None where `data_shapes` varies it
    target: str

    @property
    def column(self) -> tuple[str, str, int | None]:
        return self.machine, self.model, self.batch_size


class CellRecord(Frozen):
    machine: str
    model: str
    batch_size: int | None
    target: str

    @property
    def key(self) -> CellKey:
        return CellKey(self.machine, self.model, self.batch_size, self.target)


class Goal(Frozen):
    """Says what `tune` searches for."""

    objective: str  # a row of metrics.py
    budgets: dict[str, float] = {}  # by metric, each in its unit
    rate: float | None = None  # of the requests, for the targets that have none


class Tuning(Frozen):
    """Records what `tune` was asked, so that its folder alone can resume it."""

    goal: Goal
    seconds: float  # as first given, which set the length of its trials


class Tried(Frozen):
    """Records a candidate's screening figures, which are rough. The best one is biased low."""

    target: str
    batch_size: int | None
    runtime: str
    precision: str
    outcome: Outcome
    reason: str | None = None
    cost: float | None = None  # by the objective; for throughput, milliseconds an item
    error: float | None = None
    score: float | None = None  # on the samples that were held back; higher is better
    trials: int = 0


class Search(Frozen):
    """Records how `tune` chose the cells of one model."""

    machine: str
    model: str
    goal: Goal
    baseline: tuple[int | None, str] | None  # the batch size and target of the model as given
    finished: bool  # nothing else was likely to win, and the winner is confirmed
    space: int  # how many candidates there are
    samples: int  # that confirm quality
    candidates: list[Tried]
    untried: list[str] = []  # the titles of the runtimes that have candidates, and no tried one
    spent: dict[str, float] = {}  # seconds, by what the last command did with them


class Gate(Frozen):
    """Holds the limits that `compare` applies. It judges nothing if both are None."""

    fail_above: float | None = None  # of time and memory
    max_drop: float | None = None  # of quality, as given

    @property
    def has_limit(self) -> bool:
        return self.fail_above is not None or self.max_drop is not None

    @property
    def allowed_drop(self) -> float:
        return Settings().max_drop if self.max_drop is None else self.max_drop


class OutputChange(Frozen):
    """Compares the new model's outputs with the old one's, on the same inputs."""

    batch_size: int | None
    error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    problem: str | None = None  # why they cannot be compared


class Header(Frozen):
    """Starts a journal. A resumed run repeats it if its fingerprint has gained entries."""

    type: Literal["header"] = "header"
    format: int = FORMAT
    harness: str
    run: str  # a random id
    started: str  # ISO 8601, UTC
    command: str  # one that repeats the run from inside the results folder
    matrix: str  # YAML, as saved beside the journal
    settings: StoredSettings
    task: Literal["run", "profile"] = "run"  # the command
    fingerprint: dict[str, str]  # what must not change before `--resume`, by name
    searches: list[Search] = []  # as release 0.2 stored them
    gate: Gate | None = None  # of `compare`
    tuning: Tuning | None = None


class MachineRecord(Frozen):
    type: Literal["machine"] = "machine"
    machine: Machine


class SearchRecord(Frozen):
    """Records a search so far, and replaces earlier records of its machine and model."""

    type: Literal["search"] = "search"
    search: Search
    matrix: str  # YAML that lists the finalists of all searches, in place of the header's


class Planned(CellRecord):
    """Lists a cell in display order. A cell with no further record was not reached."""

    type: Literal["cell"] = "cell"
    spec: TargetInfo
    settings: RuntimeSettings | None = None  # see cell_settings.py; the first release wrote none


class WorkloadRecord(Frozen):
    """Records what a column's cells were given to run."""

    type: Literal["workload"] = "workload"
    machine: str
    model: str
    batch_size: int | None
    identity: str  # equal where model, weights and inputs are, on any machine
    source: str  # the matrix key: "torchvision", "onnx", "op", ...
    weights: str
    random_weights: bool = False
    precision: str = "fp32"
    size_bytes: int | None = None
    inputs: list[InputInfo]
    groups: list[GroupInfo]
    reference: str | None = None  # the target that computed it
    flops: int | None = None  # of one run, for single operators
    moved_bytes: int | None = None  # read and written by one run in the model's own precision
    half_moved_bytes: int | None = None  # the same in fp16 or bf16
    commit: str | None = None  # of a hub model
    supplied_rows: int | None = None  # of the user's own data
    change_from_old: OutputChange | None = None  # of the new model in `compare`
    task: TaskSpec | None = None  # as it was scored, and as a deployment answers
    has_data: bool = False  # its cells are to be scored on real samples
    warnings: list[CellWarning] = []  # for each of its cells
    notes: list[str] = []

    @property
    def has_random_inputs(self) -> bool:
        origins = (info.origin for info in self.inputs)
        return any(
            origin.startswith(("random ", "uniform ", "standard normal")) for origin in origins
        )


class Trial(CellRecord):
    type: Literal["trial"] = "trial"
    id: str  # random: the same trial given twice counts once
    round: int
    block: str | None  # shared by the trials that were interleaved; None for one that ran alone
    pid: int
    # Every run in order. With G groups, sample i belongs to group i % G. Under load:
    # request latencies, none of them warm-up, thinned evenly to at most 20,000.
    samples_ns: list[int]
    execute_ns: list[int] | None = None  # the part of each that is not I/O, where that is known
    extra_ns: list[int] = []  # further interleaved runs, for comparing close cells
    requests_per_s: float | None = None  # in a closed loop, or as `rate: max` confirmed it
    pacing: Pacing | None = None
    calls: Calls | None = None
    generated: Generated | None = None
    phases_ms: dict[str, float | None]  # import, load, prepare, first_run
    # "prepare" is inside load, "io" inside execute, "compile" in first_run.
    combined: list[str] = []
    cold_start_ms: float | None = None
    rss_bytes: dict[str, int | None]  # baseline, load, prepare, execute, peak
    rss_trace: list[int] = []  # after each turn
    device_memory_bytes: int | None = None
    other_load: float | None = None  # CPUs that other programs kept busy meanwhile
    throttled: float | None = None  # the share of its time in which a CPU quota stopped it
    power_saving: str | None = None  # "on battery", or the low-power mode's name
    actual: Actual
    check: Check
    scores: Scores | None = None  # in a cell's first trial
    # Likewise: a few values of its outputs, by a digest of their inputs. See build/examples.py.
    sketches: dict[str, list[list[float]]] = {}
    scores_against_old: Scores | None = None  # in `compare`: against the old model's answers
    bits_per_weight: float | None = None  # of a converted decoder, with its scales
    output_shapes: list[list[int]] | None = None  # at the first group's shape
    notes: list[str] = []
    seconds: float = 0  # of wall time that it cost, which `budget` counts
    recording: Recording | None = None  # in a profile: what a second, profiled process gave
    log: str | None = None

    @property
    def overloaded(self) -> bool:
        return bool(self.pacing and self.pacing.overloaded)

    @property
    def can_be_ranked(self) -> bool:
        is_incomplete = self.calls and (self.calls.failed or self.calls.did_less)
        return not (self.check.mismatch or self.overloaded or is_incomplete)

    def was_disturbed(self, usable_cpus: int) -> bool:
        """Say whether other programs kept half a CPU busy, or a tenth of a large machine."""
        return (self.other_load or 0) >= max(0.5, 0.1 * usable_cpus)


class Stopped(CellRecord):
    """The cell has no figure, whatever trials came before."""

    type: Literal["stopped"] = "stopped"
    failure: Failure

    @classmethod
    def of(cls, key: CellKey, failure: Failure) -> "Stopped":
        return cls(**key._asdict(), failure=failure)


Record = Annotated[
    Header | MachineRecord | SearchRecord | Planned | WorkloadRecord | Trial | Stopped,
    Field(discriminator="type"),
]
