"""What `harness profile` costs: its time, how reading grows with the runs, and its memory."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import CPU_TARGETS, HARNESS, cost_of, ratio, save_onnx

from harness import registry
from harness.build.workers import backend_fields
from harness.protocol.runtime import CellSpec
from harness.system.processes.process import OWN_PYTHON, Process

MODEL = sys.argv[1] if sys.argv[1:] else "efficientnet_b4"
NODES = 200
RUNS = 20


def whole_command(folder: Path) -> None:
    matrix = folder / "matrix.yaml"
    matrix.write_text(f"models: [{MODEL}]\ntargets: [{', '.join(CPU_TARGETS)}]\n")
    cost_of(*HARNESS, "profile", matrix, "-t", "ort-cpu", "--runs", 2, "--out", folder / "warm")
    cost = cost_of(*HARNESS, "profile", matrix, "--out", folder / "timed")
    print(f"{MODEL} on three CPU targets, warm cache: {cost.seconds:.1f} s (goal: under 45)")
    print(f"the orchestrator's peak: {cost.peak_mb:.0f} MB (goal: under 300)")


def reading_seconds(model: Path, runs: int) -> float:
    """ONNX Runtime's profile is the one that is read in one piece, after the last run."""
    values = model.with_suffix(".bin")
    values.write_bytes(bytes(64))
    job = {
        "task": "profile",
        **backend_fields("ort"),
        "backend": registry.runtime("ort").profiler,
        "settings": registry.resolve("ort", CellSpec()),
        "model": {"path": model},
        "groups": [[{"name": "v0", "dtype": "float32", "shape": [16], "file": values}]],
    }
    with Process(OWN_PYTHON, job, timeout=600) as process:
        process.wait_for("ready")
        process.send(f"profile 0 {runs}")
        process.wait_for("turn")
        start = time.perf_counter()
        process.send("finish")
        process.wait_for("result")
        return time.perf_counter() - start


def many_runs(folder: Path) -> None:
    chain = " ".join(f"v{number + 1} = Sin(v{number})" for number in range(NODES))
    text = f"chain (float[16] v0) => (float[16] v{NODES}) {{ {chain} }}"
    model = save_onnx(folder / "chain.onnx", text)
    pairs = [(reading_seconds(model, 10 * RUNS), reading_seconds(model, RUNS)) for _ in range(5)]
    many, few = zip(*pairs, strict=True)
    print(
        f"reading {10 * RUNS} runs against {RUNS}: {median(many):.2f} s and {median(few):.2f} s, "
        f"a ratio of {ratio(many, few)} (goal: at most 10)"
    )
    flags = ["-t", "ort-cpu", "--runs", 1001, "--average-last", 1000, "--out", folder / "long"]
    peak = cost_of(*HARNESS, "profile", model, *flags).peak_mb
    print(
        f"the orchestrator's peak at 1,000 runs of {NODES} nodes: {peak:.0f} MB (goal: under 300)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        whole_command(Path(scratch))
        many_runs(Path(scratch))
