"""The native hosts against Python on the same runtime, and what a cached stack adds to a command.

Needs the toolchains of docs/stacks.md. The first run also builds the hosts and exports the model.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from common import one_node, ratio

import harness
from harness.build.workers import launchers_for
from harness.matrix.targets import Target
from harness.system.cache import Cache
from harness.system.progress import Progress

NATIVE = {"ort-cpu-cpp": "ort-cpu", "ort-cpu-csharp": "ort-cpu", "openvino-cpu-cpp": "openvino-cpu"}
TARGETS = [
    {"runtime": "ort", "host": ["python", "cpp", "csharp"]},
    {"runtime": "openvino", "host": ["python", "cpp"]},
]
CACHED: list[dict[str, Any]] = [
    {"runtime": "ort", "host": "cpp"},
    {"runtime": "ort", "host": "csharp"},
    {"runtime": "openvino", "host": "cpp"},
    {"runtime": "ort", "packages": ["onnxruntime==1.20.1"]},
    {"runtime": "ort", "packages": ["onnxruntime==1.20.1"], "host": "cpp"},
]


def against_python(model: str | Path, goal: str, out: Path, trials: int, runs: int) -> None:
    """All five cells are interleaved, so each round gives a ratio in which drift has cancelled."""
    measured = runs * 3 // 4
    results = harness.measure_model(
        model, out, targets=TARGETS, trials=trials, runs=runs, average_last=measured
    )
    figures = {}
    for cell in results.cells:
        if cell.status != "ok":
            raise SystemExit(f"{cell.target} is {cell.status}: {cell.reason}")
        figures[cell.target] = [
            statistics.fmean(trial.samples_ns[-measured:]) for trial in cell.trials
        ]
    print(f"{Path(model).stem}, {trials} trials: each host's time over Python's (goal: {goal})")
    for native, python in NATIVE.items():
        ours, theirs = (statistics.fmean(figures[name]) / 1e6 for name in (native, python))
        found = ratio(figures[native], figures[python])
        print(f"  {native:<18}{found}  {ours:.4g} ms against {theirs:.4g} ms")


def cached_stacks() -> None:
    print("Finding and verifying a cached stack (goal: under 0.2 s)")
    for keys in CACHED:
        target, seconds = Target(**keys), []
        for _ in range(6):
            start = time.perf_counter()
            launchers_for(target, Cache(), Progress())  # a new Cache remembers nothing
            seconds.append(time.perf_counter() - start)
        print(f"  {target.label:<34}{statistics.median(seconds[1:]):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="efficientnet_b4")
    parser.add_argument("--trials", type=int, default=6, choices=range(2, 101), metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = one_node(folder)
        against_python(arguments.model, "at most 1.02", folder / "large", arguments.trials, 24)
        against_python(small, "under 1", folder / "small", min(arguments.trials, 3), 20)
    cached_stacks()


if __name__ == "__main__":
    main()
