"""A load decides when a trial's requests start, and which of them count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

# An accelerator's clocks drop when it is idle, and a pool of threads takes time to fill.
LONG_WARMUP_NS = 500_000_000
MOST_LATENCIES = 20_000  # of a trial under load, in the journal
SAMPLES_FOR = {"p50": 20, "p90": 100, "p95": 200, "p99": 1000}  # a percentile needs ten above it


class Method(Protocol):
    """The matrix's top-level settings, as far as loads read them."""

    @property
    def runs(self) -> int: ...

    @property
    def average_last(self) -> int: ...

    @property
    def duration(self) -> float: ...

    @property
    def percentile(self) -> int | None: ...


class TrialState(Protocol):
    """What is known of a trial between two of its turns."""

    on_cpu: bool
    interleaved: bool
    warms_up: bool  # as its workload says
    turns_taken: int
    cycle_ns: int  # the time of its last cycle: one run at each of the model's shapes


class Turn(NamedTuple):
    """One `run` command. Other trials of an interleaved group are suspended meanwhile."""

    amount: int  # in the load's own unit, such as runs or nanoseconds
    warmup_ns: int


@dataclass(frozen=True)
class Load(ABC):
    """A way in which requests arrive. Cells are ranked only against those of an equal load.

    A subclass's fields are the keys of a target that choose it.
    """

    name: ClassVar[str]  # of its folder
    driver: ClassVar[str]  # its worker's side, as "module:Class"
    metric: ClassVar[str]  # the row of results/metrics.py that ranks its cells
    interleaves: ClassVar[bool]  # whether cells on the CPU may be interleaved
    under_load: ClassVar[bool]  # requests overlap, so latencies have no order and scatter widely
    mixes_shapes: ClassVar[bool] = False  # requests draw their shapes, so samples have no group
    has_queue: ClassVar[bool] = False  # requests arrive whether or not a client is free
    unused_settings: ClassVar[tuple[str, ...]] = ("percentile",)

    @classmethod
    @abstractmethod
    def of(cls, target: Any) -> "Load | None":
        """The load, if the target's keys ask for it. Of several, that with most keys wins."""

    @property
    def clients(self) -> int:
        """How many requests may be in flight at once."""
        return 1

    @property
    def fixed_rate(self) -> float:
        """The requests that arrive each second, or 0 where that is not given."""
        return 0

    @property
    def suffix(self) -> str:
        """What it adds to a target's name."""
        return ""

    @property
    def qualifier(self) -> str:
        """What it adds to the title of a column or a table."""
        return ""

    @property
    def order(self) -> tuple[int, str, tuple[Any, ...]]:
        """Its place among the grids of a model: the simplest load comes first."""
        return len(vars(self)), self.name, astuple(self)

    def explain(self, method: Method) -> str:
        """A sentence for the report's method, where a trial is not `runs` runs."""
        return ""

    def parameters(self, method: Method) -> dict[str, Any]:
        """What its driver finds in the job's `scenario`."""
        return asdict(self)

    @abstractmethod
    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        """What follows a trial's first run. Each turn is asked for once the last has ended."""

    def seconds(self, method: Method) -> float:
        """How long a trial lasts by design, which its `timeout` does not count."""
        return 0

    def runs(self, method: Method) -> int:
        """Say how many cycles the worker's first loop makes, the first run included."""
        return 1

    def stored(self, samples: int) -> slice:
        """Choose the cycles that go into the journal, given how many samples there are."""
        return slice(None, None, math.ceil(samples / MOST_LATENCIES) if self.under_load else 1)

    def measured(self, method: Method) -> slice:
        """The stored cycles that count. The others are warm-up."""
        return slice(None)

    def traffic(self, weights: Sequence[float]) -> Sequence[float]:
        """How often each shape is run, for counting items."""
        return weights
