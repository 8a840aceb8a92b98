"""The timing loop: the one place where Python reads a clock around an inference."""

from array import array
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.tensors import Array, Inputs


class Loop:
    """Times cycles: one run of each group of inputs, in order. Most jobs have one group."""

    def __init__(self, backend: Backend, groups: list[Inputs]) -> None:
        self._backend = backend
        self._groups = groups
        self._full = not backend.job.inference_only
        self._refill = self._full or max(len(groups), len(backend.job.groups)) > 1
        self._outputs: Any = None
        self._next = 0
        # Allocated up front, so that no run pays for growing them.
        self.total_ns = array("q", bytes(8 * backend.job.runs * len(groups)))
        self.execute_ns = array("q", self.total_ns)
        if not self._refill:
            backend.set_inputs(groups[0])

    def run(self, cycles: int, warmup_ns: int) -> None:
        """Run untimed for `warmup_ns`, then time `cycles` cycles with no pause in between."""
        backend, full, refill, clock = self._backend, self._full, self._refill, perf_counter_ns
        set_inputs, execute, get_outputs = backend.set_inputs, backend.execute, backend.get_outputs
        groups, total_ns, execute_ns = self._groups, self.total_ns, self.execute_ns
        slot, outputs, self._outputs = self._next, None, None
        last = slot + cycles * len(groups)
        warm = clock() + warmup_ns if warmup_ns else 0
        before = after = 0  # warm-up cycles, around its deadline
        while slot < last:
            # On a busy machine the deadline usually passes while we are descheduled, which leaves
            # the caches cold. So a short run is repeated a few times more.
            if warming_up := clock() < warm:
                before += 1
            elif warming_up := after < min(32, before // 16):
                after += 1
            for inputs in groups:
                outputs = None
                backend.release_outputs()
                backend.reset_state()
                start = clock()
                if refill:
                    set_inputs(inputs)
                filled = clock()
                execute()
                executed = end = clock()
                if full:
                    outputs = get_outputs()
                    end = clock()
                execute_ns[slot] = executed - filled
                total_ns[slot] = end - (start if full else filled)
                slot += 1
            if warming_up:  # same code, so equally warm; the next cycle overwrites these samples
                slot -= len(groups)
        self._next, self._outputs = slot, outputs

    def repeat_first_cycle(self) -> None:
        self._next = 0
        self.run(1, 0)

    def last_cycle_ns(self) -> int:
        return sum(self.total_ns[self._next - len(self._groups) : self._next])

    def outputs(self) -> Iterator[tuple[int, list[tuple[str, Array]]]]:
        """Each group's outputs. Runtimes reuse buffers, so all but the last are computed again."""
        backend, last = self._backend, len(self._groups) - 1
        yield last, backend.named(self._outputs if self._full else backend.get_outputs())
        for number in range(last):
            yield number, infer(backend, self._groups[number])


def infer(backend: Backend, inputs: Inputs) -> list[tuple[str, Array]]:
    """One run, untimed."""
    backend.reset_state()
    backend.set_inputs(inputs)
    backend.execute()
    return backend.named(backend.get_outputs())
