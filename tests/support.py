"""What tests share: running the real command, and making tiny models."""

import json
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import forks
import numpy as np
import psutil
import pytest
import yaml

ROOT = Path(__file__).parent.parent
HARNESS = [sys.executable, "-m", "harness"]
QUICK = {"runs": 3, "average_last": 2, "trials": 1}


def require(condition, reason):
    """Skip where a download, an extra or a toolchain is missing. CI must have them all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@dataclass
class Done:
    code: int
    stdout: str
    stderr: str
    out: Path | None = None

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text(encoding="utf-8"))

    @property
    def cells(self):
        return self.results["cells"]

    def cell(self, target, batch_size=None, model=None):
        [found] = [
            cell
            for cell in self.cells
            if cell["target"] == target
            and batch_size in (None, cell["batch_size"])
            and model in (None, cell["model"])
        ]
        return found

    @property
    def statuses(self):
        return {cell["target"]: cell["status"] for cell in self.cells}


def harness(*arguments, cwd=None, env=None, fresh=False, **options):
    """Run the real command. Whatever happens, the user is never shown a traceback.

    It is a fork (see forks.py) unless `fresh`, `options` or a foreign variable needs a new Python.
    """
    forked = None if fresh or options else forks.command(env or {})
    done = subprocess.run(
        [*(forked or HARNESS), *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=900,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Done(done.returncode, done.stdout, done.stderr)


def write_matrix(folder, **keys):
    path = folder / "matrix.yaml"
    plain = json.loads(json.dumps({**QUICK, **keys}, default=str))
    path.write_text(yaml.safe_dump(plain, sort_keys=False), encoding="utf-8")
    return path


def run_matrix(folder, *flags, env=None, **keys):
    """Write a quick matrix into `folder`, and run it into a new folder there."""
    out = folder / f"out-{len(list(folder.glob('out-*')))}"
    done = harness("run", write_matrix(folder, **keys), "--out", out, *flags, env=env)
    done.out = out
    return done


# Runs the script where importing the harness fails, then keeps one output for the test.
_DRIVER = """
import faulthandler, runpy, sys, numpy
faulthandler.dump_traceback_later(300, exit=True)  # a script that hangs tells where
sys.modules["harness"] = None
script = runpy.run_path(sys.argv[1])
script["main"]()
inputs = script["read"]("inputs-0.npz")
numpy.savez(sys.argv[2], script["load"]()()(inputs)[0], **inputs)
"""


def run_script(folder):
    """The unit that a deployment folder's script prints, and its inputs with its first output."""
    command = [sys.executable, "-c", _DRIVER, folder / "run.py", folder / "seen.npz"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder.parent)
    assert done.returncode == 0, done.stderr
    figure, unit = done.stdout.split()
    assert float(figure) > 0
    return unit, dict(np.load(folder / "seen.npz"))


def answer_of(folder, *arguments):
    """Return what a deployment's script prints."""
    command = [sys.executable, folder / "run.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def onnx_model(path, text, opset=18, **weights):
    """Save a graph written in ONNX's text syntax, with arrays as its initializers."""
    import onnx

    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path


def tiny_onnx(folder, name="tiny.onnx"):
    """y = tanh(x @ w), with x of shape [batch, 8]."""
    text = "tiny (float[batch,8] x) => (float[batch,4] y) { h = MatMul(x, w)  y = Tanh(h) }"
    w = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    return onnx_model(folder / name, text, w=w)


def convolutional_onnx(folder):
    """Conv, Relu, pooling and MatMul, on `image` [batch, 3, 6, width] and `bias` [batch, 5]."""
    text = """
    net (float[batch,3,6,width] image, float[batch,5] bias) => (float[batch,5] y) {
        convolved = Conv<pads=[1,1,1,1]>(image, kernel)
        features = Relu(convolved)
        pooled = GlobalAveragePool(features)
        flat = Flatten(pooled)
        product = MatMul(flat, head)
        y = Add(product, bias)
    }"""
    normal = np.random.default_rng(0).standard_normal
    weights = {"kernel": normal((8, 3, 3, 3), np.float32), "head": normal((8, 5), np.float32)}
    return onnx_model(folder / "net.onnx", text, **weights)


def wheel(folder, name, code=""):
    """Version 1.0 of a package with one module."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def eventually(condition, seconds=120):
    """Wait for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
