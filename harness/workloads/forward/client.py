"""One forward pass in a worker. Its one part is the time that is not I/O."""

from time import perf_counter_ns
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.tensors import Array, Inputs
from harness.worker.loop import Client, Outputs


class ForwardClient(Client):
    parts = 1

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._times_io = not backend.job.inference_only
        self._inputs: Inputs | None = None
        self._outputs: Any = None

    def prepare(self) -> None:
        self.backend.prepare()

    def another(self) -> Client:
        return ForwardClient(self.backend.client())

    def request(self, inputs: Inputs) -> tuple[int, int, int]:
        backend, clock, self._outputs = self.backend, perf_counter_ns, None
        set_inputs, execute, get_outputs = backend.set_inputs, backend.execute, backend.get_outputs
        backend.release_outputs()
        backend.reset_state()
        if not self._times_io:
            if inputs is not self._inputs:
                set_inputs(inputs)
                self._inputs = inputs
            started = clock()
            execute()
            ended = clock()
            return started, ended, ended - started
        started = clock()
        set_inputs(inputs)
        filled = clock()
        execute()
        executed = clock()
        outputs = get_outputs()
        ended = clock()
        self._outputs = outputs
        return started, ended, executed - filled

    def last_outputs(self) -> Outputs:
        return self.backend.named(self._outputs if self._times_io else self.backend.get_outputs())

    def name_parts(self, waits: Array, *parts: Array) -> dict[str, Array]:
        job = self.backend.job
        overlapping = job.scenario.get("concurrency") or job.scenario.get("rate")
        inseparable = self._times_io and "io" in self.backend.combined
        return {} if overlapping or inseparable else {"execute": parts[0]}
