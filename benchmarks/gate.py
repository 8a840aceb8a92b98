"""How often, and how soon, `compare --fail-above 5%` catches a model of 20 ms that gained 10%."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import HARNESS, lone_trial, prepared, save_onnx

_LAYERS, _WIDTH, _REPEATS = 20, 512, 10


def chain(path: Path, layers: int, rows: int) -> Path:
    """Equal layers, so that the work is in proportion to their number."""
    steps = " ".join(f"p{n} = MatMul(h{n}, w) h{n + 1} = Relu(p{n})" for n in range(layers))
    shape = f"float[1,{rows},{_WIDTH}]"
    weights = np.eye(_WIDTH, dtype=np.float32)
    return save_onnx(path, f"chain ({shape} h0) => ({shape} h{layers}) {{ {steps} }}", w=weights)


def main(folder: Path, repeats: int) -> None:
    sample = lone_trial(prepared(str(chain(folder / "sample.onnx", _LAYERS, 256)), ["ort-cpu"]))
    rows = round(256 * 20e6 / np.median(sample.samples_ns) / 16) * 16
    old = chain(folder / "old.onnx", _LAYERS, rows)
    new = chain(folder / "new.onnx", _LAYERS * 11 // 10, rows)
    command = [*HARNESS, "compare", str(old), str(new), "-t", "ort-cpu", "--fail-above", "5%"]
    caught = 0
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([*command, "--json"], cwd=folder, capture_output=True, check=False)
        seconds, change = time.perf_counter() - start, json.loads(done.stdout)["cells"][0]["time"]
        caught += change["verdict"] == "regression" and seconds <= 60
        print(
            f"{change['old']:.1f} ms, {change['ratio']:.3f}, {change['verdict']}, {seconds:.0f} s"
        )
    print(f"caught within a minute: {caught} of {repeats} (goal: 9 in 10)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else _REPEATS)
