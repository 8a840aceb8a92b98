"""A load decides when a trial's requests start, and which of them count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

# An accelerator's clocks drop when it is idle, and a pool of threads takes time to fill.
LONG_WARMUP_NS = 500_000_000
MOST_LATENCIES = 20_000  # of a trial under load, in the journal
SAMPLES_FOR = {"p50": 20, "p90": 100, "p95": 200, "p99": 1000}  # a percentile needs ten above it
LIMITS = ("max_p99", "max_ttft", "max_tpot")  # the keys of a target that limit a request's times
LONGEST_SECONDS = 120  # for which a trial is extended to reach a percentile


def limits_of(target: Any) -> dict[str, float]:
    """Return the limits that a target or a load sets, in milliseconds, by what they limit."""
    return {key.removeprefix("max_"): limit for key in LIMITS if (limit := getattr(target, key))}


def limits_in_a_name(target: Any) -> str:
    return "-".join(f"{name}={limit:g}ms" for name, limit in limits_of(target).items())


class Method(Protocol):
    """Lists the matrix's top-level settings that loads read."""

    @property
    def runs(self) -> int: ...

    @property
    def average_last(self) -> int: ...

    @property
    def duration(self) -> float: ...

    @property
    def percentile(self) -> int | None: ...


class TrialState(Protocol):
    """Lists what is known of a trial between two of its turns."""

    on_cpu: bool
    interleaved: bool
    warms_up: bool  # as its workload says
    turns_taken: int
    cycle_ns: int  # the time of its last cycle: one run at each of the model's shapes
    shortest_cycle_ns: int  # the least of those among the trials that take turns together


class Turn(NamedTuple):
    """Describes one `run` command, during which other interleaved trials are suspended."""

    amount: int  # in the load's own unit, such as runs or nanoseconds
    warmup_ns: int


@dataclass(frozen=True)
class Load(ABC):
    """Describes how requests arrive. Cells are ranked only against those of an equal load.

    A subclass's fields are the keys of a target that choose it.
    """

    served: bool = field(default=False, kw_only=True)  # by its deployment's server

    name: ClassVar[str]  # of its folder
    driver: ClassVar[str]  # its worker's side, as "module:Class"
    calling: ClassVar[str]  # the same for requests over HTTP, as "module:function"
    metric: ClassVar[str]  # the row of results/metrics.py that ranks its cells
    interleaves: ClassVar[bool]  # whether cells on the CPU may be interleaved
    under_load: ClassVar[bool]  # requests overlap, so latencies have no order and scatter widely
    mixes_shapes: ClassVar[bool] = False  # requests draw their shapes, so samples have no group
    has_queue: ClassVar[bool] = False  # requests arrive whether or not a client is free
    unused_settings: ClassVar[tuple[str, ...]] = ("percentile",)

    @classmethod
    @abstractmethod
    def of(cls, target: Any) -> "Load | None":
        """Return this load if the target's keys ask for it. The one with the most keys wins."""

    @property
    def clients(self) -> int:
        """Return how many requests may be in flight at once."""
        return 1

    @property
    def fixed_rate(self) -> float:
        """Return the requests that arrive each second, or 0 if no rate is given."""
        return 0

    @property
    def suffix(self) -> str:
        """Return what the load adds to a target's name."""
        return ""

    @property
    def qualifier(self) -> str:
        """Return what the load adds to the title of a column or a table."""
        return ""

    @property
    def order(self) -> tuple[int, str, tuple[Any, ...]]:
        """Return a sort key for a model's grids, which puts the simplest load first."""
        return len(vars(self)), self.name, astuple(self)

    def explain(self, method: Method) -> str:
        """Describe the method for the report, if a trial is not simply `runs` runs."""
        return ""

    def parameters(self, method: Method, screening: bool = False) -> dict[str, Any]:
        """Return the job's `scenario`, which its driver reads. Screening may be less exact."""
        return asdict(self)

    @abstractmethod
    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        """Yield the turns after a trial's first run, each once the previous one has ended."""

    def seconds(self, method: Method) -> float:
        """Return a trial's planned duration, which does not count against its `timeout`."""
        return 0

    def runs(self, method: Method) -> int:
        """Say how many cycles the worker's first loop makes, the first run included."""
        return 1

    def stored(self, samples: int) -> slice:
        """Choose the cycles that go into the journal, given how many samples there are."""
        return slice(None, None, math.ceil(samples / MOST_LATENCIES) if self.under_load else 1)

    def measured(self, method: Method) -> slice:
        """Return the slice of stored cycles that count. The others are warm-up."""
        return slice(None)

    def traffic(self, weights: Sequence[float]) -> Sequence[float]:
        """Return how often each shape is run, for counting items."""
        return weights
