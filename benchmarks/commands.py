"""Start-up, limits, and the orchestrator's time and memory. Memory figures need Linux."""

import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from common import HARNESS, ROOT, cost_of, one_node, save_onnx

import harness


def show(what: str, goal: str, *arguments: object, exit_code: int = 0, times: int = 5) -> None:
    costs = [cost_of(*HARNESS, *arguments, exit_code=exit_code) for _ in range(times)]
    seconds = statistics.median(cost.seconds for cost in costs)
    print(f"{what}: {seconds:.2f} s, {max(cost.peak_mb for cost in costs):.0f} MB (goal: {goal})")


def start_up(folder: Path) -> None:
    show("--help", "0.5 s", "--help")
    show("--dry-run", "0.5 s", "run", ROOT / "configs/matrix.yaml", "--dry-run")
    matrix = folder / "matrix.yaml"
    for count in (125, 1250):
        models = "".join(f"- {{name: m{n}, torchvision: resnet18}}\n" for n in range(count))
        matrix.write_text(f"models:\n{models}exclude: [{{device: cuda, model: 'm1*'}}]")
        show(f"dry run of {8 * count:,} cells", "3 s for 10,000", "run", matrix, "--dry-run")
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    axes = ", ".join(f"{axis}: {list(range(1, 1000))}" for axis in ("threads", "concurrency"))
    refused = {
        "a misspelt key": "models: [resnet18]\nrusn: 3",
        "a 50 MB file": "#" * 50_000_000,
        "deep nesting": "[" * 1_000_000,
        "an alias bomb": f"a0: &a0 [x]\n{aliases}",
        "a million values": f"models: [{'a,' * 1_000_000}]",
        "a million targets": f"models: a\ntargets: {{runtime: ort, {axes}}}",
        "60,000 models": f"models: [{','.join(f'm{n}' for n in range(60_000))}]",
    }
    for what, text in refused.items():
        matrix.write_text(text)
        show(f"refusing {what}", "2 s, 200 MB", "run", matrix, exit_code=2, times=1)


def model_files(folder: Path) -> None:
    text = "m (float[batch,N] x) => (float[batch,N] y) { h = MatMul(x, w)  y = Tanh(h) }"
    for size, times, goal in ((64, 5, "5 s"), (16_000, 1, "150 MB")):
        weights = np.random.default_rng(0).standard_normal((size, size), np.float32) / size
        model = save_onnx(folder / f"{size}.onnx", text.replace("N", str(size)), w=weights)
        costs = [
            cost_of(
                *HARNESS, "run", model, "--trials", 1, "--out", folder / f"out-{size}-{n}",
                env={**os.environ, "HARNESS_CACHE": str(folder / f"cache-{size}-{n}")},
            )
            for n in range(times)
        ]  # fmt: skip
        print(
            f"run of a {model.stat().st_size / 1e6:.2f} MB ONNX file, empty cache: "
            f"{statistics.median(cost.seconds for cost in costs):.2f} s, "
            f"{costs[0].peak_mb:.0f} MB (goal: {goal})"
        )


def loop_memory(folder: Path) -> None:
    targets = ["ort-cpu", "openvino-cpu"]
    few, many = (
        harness.measure_model(
            one_node(folder), folder / f"runs-{n}", targets=targets, runs=n, trials=1
        )
        for n in (10, 100_000)
    )
    for a, b in zip(few.cells, many.cells, strict=True):
        grown = (b.peak_rss_bytes or 0) - (a.peak_rss_bytes or 0)
        print(f"{a.target}, 100,000 runs over 10: {grown / 1e6:+.1f} MB (the samples are 1.6 MB)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (start_up, model_files, loop_memory):
            part(Path(scratch))
