"""A closed loop in a worker: each client has a thread, and a turn lasts a number of nanoseconds."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter_ns

from harness.worker.driver import Driver, Measurement
from harness.worker.loop import Loop


class ClosedLoopDriver(Driver):
    def run(self, amount: int, warmup_ns: int) -> None:
        clients = range(self.backend.job.scenario["concurrency"])
        loops = [Loop(self.backend.client(), self.groups) for _ in clients]
        begin = perf_counter_ns() + warmup_ns
        finished: list[Loop] = []

        def keep_busy(loop: Loop) -> tuple["array[int]", int]:
            latencies = array("q")
            with self.backend.thread_context():
                try:
                    while (start := perf_counter_ns()) < begin:
                        loop.repeat_first_cycle()
                    end = start
                    while end < begin + amount or not latencies:
                        loop.repeat_first_cycle()
                        latencies.extend(loop.total_ns)
                        end = perf_counter_ns()
                finally:
                    finished.append(loop)
                # Stay in flight, or the others' last requests would see an emptier machine.
                while len(finished) < len(loops):
                    loop.repeat_first_cycle()
            return latencies, end - start

        total_ns, requests_per_s = array("q"), 0.0
        with ThreadPoolExecutor(len(loops)) as pool:
            for latencies, elapsed_ns in pool.map(keep_busy, loops):
                total_ns.extend(latencies)
                requests_per_s += len(latencies) / elapsed_ns * 1e9
        self._measurement = Measurement(
            total_ns, None, loops[-1], {"requests_per_s": requests_per_s}
        )

    def measurement(self) -> Measurement:
        return self._measurement
