"""Our timing loop against a bare one on LiteRT, ExecuTorch and AOTInductor, on resnet18.

Each pair runs in its runtime's own environment, on the very session that the backend built.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns
from typing import Any

_PAIRS = 300


def bare_call(backend: Any, array: Any) -> Callable[[], object]:
    """The least that takes a NumPy input to an output in host memory."""
    if backend.job.runtime == "litert":
        model, [port] = backend._interpreter, backend._outputs.values()
        given, made = backend._indices[0], port["index"]
        return lambda: (model.set_tensor(given, array), model.invoke(), model.get_tensor(made))
    run = (
        backend._method.execute
        if backend.job.runtime == "executorch"
        else backend._package.boxed_run
    )
    from_numpy = sys.modules["torch"].from_numpy
    return lambda: run([from_numpy(array)])


def alternate(fields: dict[str, Any]) -> list[tuple[int, int]]:
    from harness.protocol.job import Job
    from harness.worker.loop import Loop
    from harness.worker.main import load_backend
    from harness.worker.tensors import read_group
    from harness.workloads.forward.client import ForwardClient

    job = Job.from_data(Path(), fields)
    backend, inputs, pairs = load_backend(job)(job), read_group(job.groups[0]), []
    with backend.thread_context():
        backend.load()
        backend.prepare()
        loop, call = Loop(ForwardClient(backend), [inputs]), bare_call(backend, *inputs.values())
        for _ in range(_PAIRS):
            loop.run(1, 0)
            start = perf_counter_ns()
            call()
            pairs.append((loop.last_cycle_ns(), perf_counter_ns() - start))
    return pairs[10:]


def main() -> None:
    from common import ROOT, prepared, ratio

    from harness.build.workers import launchers_for
    from harness.system.cache import Cache
    from harness.system.processes.process import child_environment
    from harness.system.progress import Progress

    aot = {"runtime": "torch", "options": {"aot": True}}
    work = prepared("resnet18", ["litert-cpu", "executorch-cpu", aot])
    for cell in work.cells:
        python = launchers_for(cell.target, Cache(), Progress()).trial.command[0]
        job = json.dumps(work.job(cell))
        environment = child_environment({"PYTHONPATH": str(ROOT)})
        printed = subprocess.check_output([python, __file__, job], env=environment, text=True)
        ours, bare = zip(*json.loads(printed.splitlines()[-1]), strict=True)
        print(f"{cell.target.label}, over a bare loop: {ratio(ours, bare)} (goal: 1.02)")


if __name__ == "__main__":
    print(json.dumps(alternate(json.loads(sys.argv[1])))) if sys.argv[1:] else main()
