"""Serving load: keep a number of requests in flight for a stated time."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter_ns

from harness.protocol.backend import Backend
from harness.worker.loop import Loop
from harness.worker.tensors import Inputs


class Clients:
    """A closed loop: each client, on its own thread, sends a request when its last has returned."""

    def __init__(self, backend: Backend, groups: list[Inputs]) -> None:
        self._backend = backend
        self.loops = [Loop(backend.client(), groups) for _ in range(backend.job.concurrency or 1)]
        self.total_ns = array("q")
        self.requests_per_s = 0.0

    def serve(self, duration_ns: int, settle_ns: int) -> None:
        begin = perf_counter_ns() + settle_ns
        finished: list[Loop] = []

        def keep_busy(loop: Loop) -> tuple["array[int]", int]:
            latencies = array("q")
            with self._backend.thread_context():
                try:
                    while (start := perf_counter_ns()) < begin:
                        loop.repeat_first_cycle()
                    end = start
                    while end < begin + duration_ns or not latencies:
                        loop.repeat_first_cycle()
                        latencies.extend(loop.total_ns)
                        end = perf_counter_ns()
                finally:
                    finished.append(loop)
                # Stay in flight, or the others' last requests would see an emptier machine.
                while len(finished) < len(self.loops):
                    loop.repeat_first_cycle()
            return latencies, end - start

        with ThreadPoolExecutor(len(self.loops)) as pool:
            for latencies, elapsed_ns in pool.map(keep_busy, self.loops):
                self.total_ns.extend(latencies)
                self.requests_per_s += len(latencies) / elapsed_ns * 1e9
