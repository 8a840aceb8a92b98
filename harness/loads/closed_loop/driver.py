"""Drive a closed loop in a worker. Each client has a thread, and a turn has a fixed duration."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter_ns

from harness.protocol.load import LONGEST_SECONDS
from harness.worker.loop import Driver, Loop


class ClosedLoopDriver(Driver):
    def run(self, amount: int, warmup_ns: int) -> None:
        loops = self.new_loops(self.job.scenario["concurrency"])
        begin = perf_counter_ns() + warmup_ns
        finished: list[Loop] = []
        least = self.job.scenario.get("least_in_closed_loop", 0) / len(loops) / len(loops[0].groups)
        latest = begin + LONGEST_SECONDS * 10**9

        def run_untimed(loop: Loop) -> None:
            for inputs in loop.groups:
                loop.client.request(inputs)

        def keep_busy(loop: Loop) -> float:
            """Return the client's requests a second."""
            with loop.client.backend.thread_context():
                try:
                    while (start := perf_counter_ns()) < begin:
                        run_untimed(loop)
                    end, cycles = start, 0
                    while end < begin + amount or not cycles or (cycles < least and end < latest):
                        loop.run(1, 0)
                        end, cycles = perf_counter_ns(), cycles + 1
                finally:
                    finished.append(loop)
                # Stay in flight, or the others' last requests would see an emptier machine.
                while len(finished) < len(loops):
                    run_untimed(loop)
            return cycles * len(loop.groups) / (end - start) * 1e9

        with ThreadPoolExecutor(len(loops)) as pool:
            self.facts = {"requests_per_s": sum(pool.map(keep_busy, loops))}
        self.rows, self.checked = array("q"), loops[-1]
        for loop in loops:
            self.rows.extend(loop.rows)
