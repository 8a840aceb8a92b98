"""Time requests. A workload's client makes each request, and a load's driver says when."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.tensors import Array, Inputs
from harness.worker.sketches import Sketch, sketch

Outputs = list[tuple[str, Array]]
# A request's row holds these clock readings, and then whatever parts its client reports.
DUE, STARTED, ENDED, FIRST_PART = range(4)


class Client(ABC):
    """Makes one caller's requests, one at a time."""

    parts: int  # how many numbers a request reports besides its start and its end
    usual_concurrency = 1  # the requests that it serves at once, unless a load says how many

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def prepare(self) -> None:
        """Have the backend compile the model for these requests."""

    @abstractmethod
    def another(self) -> "Client":
        """Return a client that shares the prepared model, and can run on another thread."""

    @abstractmethod
    def request(self, inputs: Inputs) -> tuple[int, ...]:
        """Make a request, and return the clock at its start and its end, and then its parts."""

    @abstractmethod
    def last_outputs(self) -> Outputs:
        """Return the outputs of the last request."""

    @abstractmethod
    def name_parts(self, waits: Array, *parts: Array) -> dict[str, Array]:
        """Return the columns to store, given all requests' parts and their waits in a queue."""

    def facts(self, groups: list[Inputs]) -> dict[str, Any]:
        """Return what else the trial's result tells of its requests."""
        return {}

    def infer(self, inputs: Inputs) -> Outputs:
        """Make a request whose time does not count."""
        self.request(inputs)
        return self.last_outputs()

    def answer(self, inputs: Inputs, wanted: list[int] | None, **options: int) -> list[Array]:
        """Return the outputs that a task scores, by their positions, or all of them."""
        outputs = [array for _, array in self.infer(inputs)]
        return outputs if wanted is None else [outputs[position] for position in wanted]

    def sketch(self, inputs: Inputs) -> Sketch:
        """Sketch the outputs that a deployment must give for these inputs."""
        return sketch([array for _, array in self.infer(inputs)])

    def within_limits(self, latencies: Array, parts: dict[str, Array]) -> Array:
        """Mark the requests whose named parts meet the load's limits on them."""
        return latencies >= 0


class Loop:
    """Times cycles: one request for each group of inputs, in order. Most jobs have one group."""

    def __init__(self, client: Client, groups: list[Inputs]) -> None:
        self.client, self.groups = client, groups
        self.rows = array("q")  # one after another
        self._cycle_size = len(groups) * (FIRST_PART + client.parts)

    def run(self, cycles: int, warmup_ns: int) -> None:
        """Run untimed for `warmup_ns`, then time `cycles` cycles with no pause in between."""
        request, rows, clock = self.client.request, self.rows, perf_counter_ns
        warm = clock() + warmup_ns if warmup_ns else 0
        before = after = 0  # warm-up cycles, around its deadline
        while cycles:
            # On a busy machine the deadline usually passes while we are descheduled, which leaves
            # the caches cold. So a short run is repeated a few times more.
            if warming_up := clock() < warm:
                before += 1
            elif warming_up := after < min(32, before // 16):
                after += 1
            for inputs in self.groups:
                row = request(inputs)
                rows.append(row[0])  # it is due when it starts
                rows.extend(row)
            if warming_up:  # the same code ran, so it is equally warm
                del rows[-self._cycle_size :]
            else:
                cycles -= 1

    def last_cycle_ns(self) -> int:
        cycle, width = self.rows[-self._cycle_size :], FIRST_PART + self.client.parts
        return sum(cycle[ENDED::width]) - sum(cycle[STARTED::width])

    def outputs(self) -> Iterator[tuple[int, Outputs]]:
        """Give each group's outputs. Buffers are reused, so all but the last are computed again."""
        last = len(self.groups) - 1
        yield last, self.client.last_outputs()
        for number in range(last):
            yield number, self.client.infer(self.groups[number])


class Driver:
    """Applies a load in a worker. This default continues the loop that made the first run."""

    def __init__(self, first: Loop) -> None:
        self.first, self.job = first, first.client.backend.job
        self.rows = first.rows  # of the requests that are stored
        self.checked = first  # the loop whose outputs are checked
        self.facts: dict[str, Any] = {}  # fields of the journal's Trial

    def run(self, amount: int, warmup_ns: int) -> None:
        """Take one turn."""
        self.first.run(amount, warmup_ns)

    def new_loops(self, count: int) -> list[Loop]:
        return [Loop(self.first.client.another(), self.first.groups) for _ in range(count)]
