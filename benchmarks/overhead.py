"""Our timing loop against the best bare loop on each runtime, and against benchmark_app.

The bare loop runs on the very session that the backend built, in alternation with ours.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
from common import CPU_TARGETS, lone_trial, one_node, prepared, ratio

from harness.protocol.job import Job
from harness.protocol.tensors import Inputs
from harness.system.processes.process import child_environment
from harness.worker.loop import ENDED, FIRST_PART, STARTED, Loop
from harness.worker.main import load_backend
from harness.worker.tensors import read_group
from harness.workloads.forward.client import ForwardClient

PAIRS = 60
APP_PAIRS = 10


def bare_call(backend: Any, inputs: Inputs) -> Callable[[], object]:
    """The least that takes NumPy inputs to outputs in host memory."""
    [array] = inputs.values()
    if backend.job.runtime == "ort":
        return partial(backend._session.run, backend._output_names, inputs)
    if backend.job.runtime == "openvino":  # the input tensor shares the array's memory
        return partial(backend._request.infer, share_outputs=True)
    module, from_numpy = backend._module, sys.modules["torch"].from_numpy
    return lambda: module(from_numpy(array))


def alternate(fields: dict[str, Any], block: int) -> str:
    job = Job.from_data(Path(), fields)
    backend, inputs = load_backend(job)(job), read_group(job.groups[0])
    with backend.thread_context():
        backend.load()
        backend.prepare()
        loop = Loop(ForwardClient(backend), [inputs])
        loop.run(block, 200_000_000)
        call, ours, bare = bare_call(backend, inputs), [], []
        for _pair in range(1, PAIRS):
            loop.run(block, 0)
            rows = np.reshape(loop.rows[-block * (FIRST_PART + 1) :], (block, -1))
            ours.append(float((rows[:, ENDED] - rows[:, STARTED]).mean()))
            total = 0
            for _ in range(block):
                start = perf_counter_ns()
                call()
                total += perf_counter_ns() - start
            bare.append(total / block)
    extra = statistics.median(a - b for a, b in zip(ours, bare, strict=True)) / 1e3
    return f"{ratio(ours, bare)}, {extra:+.2f} us a run" if block > 1 else ratio(ours, bare)


def against_bare(name: str, model: object, block: int, goal: str) -> None:
    work = prepared(model, CPU_TARGETS)
    for cell in work.cells:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = work.job(cell)
            found = process.submit(alternate, job, block).result()
        print(f"{name} on {cell.target.label}, over a bare loop: {found} (goal: {goal})")


def against_app(
    model: object, runs: int, concurrency: int | None
) -> tuple[list[float], list[float]]:
    """Median latencies in ms, or under load requests a second: ours, and benchmark_app's."""
    target = {"runtime": "openvino", "concurrency": concurrency}
    work = prepared(model, [target], runs=runs, mode="inference_only", duration=2)
    [cell], [tensor] = work.cells, work.groups[0].inputs
    how = (
        ["-hint", "throughput", "-t", 2]
        if concurrency
        else ["-api", "sync", "-hint", "latency", "-niter", runs]
    )
    app = [Path(sys.executable).with_name("benchmark_app"), "-m", cell.artifact.path, "-d", "CPU"]
    app_command = [*app, "-shape", tensor.shape, "-infer_precision", "f32", "-ip", "f32", *how]
    ours, theirs = [], []
    for _ in range(APP_PAIRS):
        record = lone_trial(work)
        ours.append(record.requests_per_s or statistics.median(record.samples_ns) / 1e6)
        printed = subprocess.check_output(list(map(str, app_command)), text=True)
        [(value, unit)] = re.findall(
            rf"{'Throughput' if concurrency else 'Median'}: +([\d.]+) (\w+)", printed
        )
        theirs.append(float(value) / (1e3 if unit == "us" else 1))
    return ours, theirs


def main(folder: Path) -> None:
    (folder / "relu.py").write_text("import torch\ndef relu(): return torch.nn.ReLU()\n")
    relu = {"python": f"{folder}/relu.py:relu", "inputs": {"input": [1, 16]}}
    against_bare("one node", relu, 1000, "3 us")
    against_bare("efficientnet_b4", "efficientnet_b4", 1, "1.02")
    ours, theirs = against_app(str(one_node(folder)), 20_000, None)
    extra = (statistics.median(ours) - statistics.median(theirs)) * 1e3
    print(f"one node, over benchmark_app: {extra:+.1f} us a run (goal: 3 us)")
    found = ratio(*against_app("efficientnet_b4", 30, None))
    print(f"efficientnet_b4, latency over benchmark_app's: {found} (goal: 1.02)")
    found = ratio(*against_app("efficientnet_b4", 30, os.cpu_count()))
    print(f"efficientnet_b4, throughput over benchmark_app's: {found} (goal: 0.97)")


if __name__ == "__main__":
    os.environ.update(child_environment({}))
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
