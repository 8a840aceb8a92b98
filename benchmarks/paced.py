"""Our paced requests against MLPerf LoadGen's Server scenario, on one loaded model, in alternation.

It needs `pip install mlcommons-loadgen`.
"""

import queue
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import mlperf_loadgen as loadgen
import numpy as np
from common import prepared, ratio

from harness.loads.poisson.driver import PoissonDriver
from harness.protocol.job import Job
from harness.worker.loop import DUE, ENDED, FIRST_PART, Loop
from harness.worker.main import load_backend
from harness.worker.tensors import read_group
from harness.workloads.forward.client import ForwardClient

_REQUESTS, _REPEATS = 2000, 6


def by_loadgen(answer: Callable[[], object], rate: float, seed: int) -> tuple[float, float]:
    """The mean and p99, in milliseconds. Its thread only queues, and one worker serves."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def issue(samples: list[Any]) -> None:
        for sample in samples:
            waiting.put(sample.id)

    def work() -> None:
        while (request := waiting.get()) is not None:
            answer()
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(request, 0, 0)])

    settings, logging = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.schedule_rng_seed = rate, seed
    settings.server_target_latency_ns, settings.min_duration_ms = 10**10, 0
    settings.min_query_count, logging.enable_trace = _REQUESTS, False
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda samples: None, lambda samples: None)
    (worker := threading.Thread(target=work)).start()
    with tempfile.TemporaryDirectory() as folder:
        logging.log_output.outdir = folder
        loadgen.StartTestWithLogSettings(system, library, settings, logging)
        summary = Path(folder, "mlperf_log_summary.txt").read_text(encoding="utf-8")
    waiting.put(None)
    worker.join()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    mean, p99 = re.findall(r"(?:Mean|99\.00 percentile) latency \(ns\) *: (\d+)", summary)
    return int(mean) / 1e6, int(p99) / 1e6


def main() -> None:
    # One thread, so that LoadGen's own threads have the other core.
    work = prepared("mobilenet_v3_small", [{"runtime": "ort", "threads": 1, "rate": 1}])
    job = Job.from_data(Path(), work.job(work.cells[0]))
    backend, groups = load_backend(job)(job), [read_group(job.groups[0])]
    backend.load()
    backend.prepare()
    loop = Loop(ForwardClient(backend), groups)

    def request() -> None:
        loop.client.request(groups[0])

    def capacity() -> float:
        start = perf_counter()
        for _ in range(200):
            request()
        return 200 / (perf_counter() - start)

    def ours(rate: float, seed: int) -> tuple[float, float]:
        job.scenario.update(rate=rate, seed=str(seed), duration=0, least_requests=_REQUESTS)
        driver = PoissonDriver(loop)
        driver.run(1, 0)
        rows = np.reshape(driver.rows, (-1, FIRST_PART + 1))
        latencies = (rows[:, ENDED] - rows[:, DUE]) / 1e6
        return float(latencies.mean()), float(np.percentile(latencies, 99))

    for load in (0.5, 0.8):
        pairs = [
            (
                ours(load * capacity(), seed),
                by_loadgen(request, load * capacity(), seed),
            )
            for seed in range(_REPEATS)
        ]
        for at, name in enumerate(("mean", "p99")):
            own, theirs = ([figures[at] for figures in side] for side in zip(*pairs, strict=True))
            spread = f"{min(theirs):.1f} to {max(theirs):.1f}"
            medians = f"{np.median(own):.1f} ms, LoadGen {np.median(theirs):.1f} ({spread})"
            print(
                f"{load:.0%}, {name}: {medians}; ratio {ratio(own, theirs)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
