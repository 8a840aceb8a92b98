"""The shipped matrix with 3 trials: with an empty cache, then against a bare script."""

import json
import os
import sys
import tempfile
from pathlib import Path

import yaml
from common import CPU_TARGETS, HARNESS, ROOT, cost_of, prepared

from harness.system.processes.process import child_environment

MATRIX = ROOT / "configs/matrix.yaml"
_SETUP = """
import json, sys, numpy as np
job = json.loads(sys.argv[1]); model = job["model"]; [[tensor]] = job["groups"]
x = np.fromfile(tensor["file"], np.float32).reshape(tensor["shape"])
"""
_BARE = {
    "torch": """
import torch, torchvision
net = torchvision.models.efficientnet_b4().eval()
net.load_state_dict(torch.load(model["source"]["weights"]))
with torch.inference_mode():
    for _ in range(20): net(torch.from_numpy(x))
""",
    "ort": """
import onnxruntime as ort
options = ort.SessionOptions(); options.add_free_dimension_override_by_name("batch", len(x))
session = ort.InferenceSession(model["path"], options, ["CPUExecutionProvider"])
for _ in range(20): session.run(None, {tensor["name"]: x})
""",
    "openvino": """
import openvino as ov
net = ov.Core().read_model(model["path"]); net.reshape(x.shape)
compiled = ov.compile_model(net, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
for _ in range(20): compiled(x)
""",
}


def bare_round() -> float:
    """One trial of each cell that the matrix measures here, with nothing around it."""
    seconds = 0.0
    for batch in (1, 4):
        work = prepared(yaml.safe_load(MATRIX.read_bytes())["models"][0], CPU_TARGETS, batch)
        for cell in work.cells:
            job = json.dumps(work.job(cell))
            script = _SETUP + _BARE[cell.target.runtime]
            seconds += cost_of(sys.executable, "-c", script, job, env=child_environment({})).seconds
    return seconds


def main(folder: Path) -> None:
    os.environ["HARNESS_CACHE"] = str(folder / "cache")
    command = [*HARNESS, "run", MATRIX, "--trials", 3, "--out"]
    cold = cost_of(*command, folder / "cold")
    print(f"empty cache: {cold.seconds:.0f} s (goal: 240), {cold.peak_mb:.0f} MB (goal: 150)")
    entries = set(folder.glob("cache/*/*"))
    before, warm = bare_round(), cost_of(*command, folder / "warm")
    bare = (before + bare_round()) / 2 * 3
    print(f"warm cache: {warm.seconds:.0f} s, {warm.seconds / bare:.2f} times bare (goal: 1.25)")
    print(f"exports made again: {len(set(folder.glob('cache/onnx/*')) - entries)} (goal: 0)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
