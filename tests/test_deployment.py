"""`pick --out` on real results: the script runs by itself, and as the worker did."""

import json
import os
import runpy
from unittest.mock import Mock, patch

import numpy as np
import pytest
from journals import example
from support import harness, onnx_model, run_matrix, run_script

from harness.deploy import script
from harness.deploy.winners import deploy_winners
from harness.protocol.job import Job
from harness.results.summary import load
from harness.worker.backends import load_backend

WEIGHTS = np.random.default_rng(0).standard_normal((8, 4), np.float32)
FACTORY = """
import torch
from scaled_layer import Scaled

def make():
    return Scaled(torch.nn.Linear(8, 4))
"""
LAYERS = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *, scale):
        return {"y": self.inner(x) * scale}
"""


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    import onnx

    folder = tmp_path_factory.mktemp("onnx")
    text = "net (float[batch,length,8] x) => (float[batch,length,4] y) { y = MatMul(x, w) }"
    model = onnx.load(onnx_model(folder / "net.onnx", text, w=WEIGHTS))
    onnx.save(
        model, folder / "net.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    done = run_matrix(
        folder,
        models=[
            {
                "name": '../net\'"""',
                "onnx": "net.onnx",
                "data_shapes": [{"length": 2}, {"length": 5}],
            }
        ],
        targets=[
            {
                "name": "ort",
                "runtime": "ort",
                "threads": 1,
                "options": {"optimization_level": "basic"},
            },
            {"name": "int8", "runtime": "ort", "precision": "int8"},
            {"name": "serving", "runtime": "openvino", "concurrency": 2},
        ],
        duration=0.1,
    )
    assert set(done.statuses.values()) == {"ok"}, done.stdout
    return done.out


@pytest.mark.parametrize(
    ("target", "unit"), [("ort", "ms"), ("int8", "ms"), ("serving", "items/s")]
)
def test_the_script_gives_the_measured_output(measured, tmp_path, target, unit):
    results = load(measured)
    cell = results.cell(target=target)
    deploy_winners([measured], results, [cell], tmp_path, one_each=True)
    [folder] = tmp_path.iterdir()
    printed, seen = run_script(folder)
    expected = seen["x"] @ WEIGHTS
    error = np.linalg.norm(seen["arr_0"] - expected) / np.linalg.norm(expected)
    assert printed == unit
    assert (1e-4 if target == "int8" else 0) <= error <= cell.error + 1e-6
    assert f"=={cell.actual.version}\n" in (folder / "requirements.txt").read_text()


def test_the_command_writes_the_winner_and_overwrites_nothing(measured, tmp_path):
    flags = "--max-error", "1e-5", "--out", tmp_path / "out"
    done = harness("pick", measured, "--json", *flags)
    assert [pick["target"] for pick in json.loads(done.stdout)["picks"]] == ["ort"]
    text = (tmp_path / "out" / "run.py").read_text()
    assert "ORT_ENABLE_BASIC" in text
    assert "intra_op_num_threads = 1" in text
    assert harness("pick", measured, *flags).code == 2
    assert (tmp_path / "out" / "run.py").read_text() == text


def test_a_factory_travels_with_its_neighbours_until_it_changes(tmp_path):
    import torch

    (tmp_path / "factory.py").write_text(FACTORY)
    (tmp_path / "scaled_layer.py").write_text(LAYERS)
    inputs = {"x": {"shape": ["batch", 8]}, "scale": {"shape": [4]}}
    models = [{"name": "net", "python": "factory.py:make", "inputs": inputs}]
    done = run_matrix(tmp_path, models=models, targets=["torch-cpu"], seed=7)
    assert harness("pick", done.out, "--out", tmp_path / "out").code == 0

    (tmp_path / "scaled_layer.py").write_text(LAYERS.replace("* scale", "+ scale"))
    _, seen = run_script(tmp_path / "out")
    torch.manual_seed(7)
    expected = torch.nn.Linear(8, 4)(torch.from_numpy(seen["x"])).detach().numpy() * seen["scale"]
    np.testing.assert_allclose(seen["arr_0"], expected, rtol=1e-5)

    refused = harness("pick", done.out, "--out", tmp_path / "again")
    assert (refused.code, "has changed" in refused.stderr) == (2, True)
    assert not (tmp_path / "again").exists()


def job_of(runtime, device, precision, options, concurrency=None):
    tensor = {"name": "x", "dtype": "float32", "shape": [1, 8]}
    return {
        "task": "measure", "runtime": runtime, "device": device, "index": 1, "threads": 3,
        "precision": precision, "options": options, "concurrency": concurrency,
        "groups": [[tensor], [{**tensor, "shape": [2, 8]}]],
    }  # fmt: skip


@pytest.mark.parametrize("precision", ["fp32", "auto", "tf32", "fp16", "int8"])
@pytest.mark.parametrize("device", ["cpu", "cuda", "tensorrt", "directml", "coreml", "webgpu"])
def test_onnx_runtime_settings_are_the_workers(tmp_path, monkeypatch, device, precision):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)
    options = {"optimization_level": "disable", "session.disable_prepacking": True, "other": 2}
    job = job_of("ort", device, precision, options)
    worker, ours = load_backend("ort")(Job(tmp_path, **job)), script._ort(job)
    theirs = worker.session_options()
    assert ours["providers"] == worker._providers()
    assert ours["level"] == theirs.graph_optimization_level.name
    key = "session.disable_prepacking"
    assert ours["entries"] == {key: theirs.get_session_config_entry(key)}


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16", "bf16", "int8"])
@pytest.mark.parametrize(("device", "concurrency"), [("cpu", None), ("cpu", 4), ("gpu", 1)])
def test_openvino_settings_are_the_workers(tmp_path, device, concurrency, precision):
    options = {"NUM_STREAMS": 2, "ENABLE_CPU_PINNING": False}
    job = job_of("openvino", device, precision, options, concurrency)
    worker = load_backend("openvino")(Job(tmp_path, **job))
    native = worker._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    worker._core = Mock(get_property=lambda *_: native)  # there may be no GPU to ask
    computed = precision if precision.upper() in native else "fp32"
    ours = script._openvino({**job, "computed_in": computed})
    assert (ours["properties"], ours["device"]) == (worker.properties(), worker._device)
    assert ours["shapes"] == worker.job.input_shapes()


@pytest.mark.filterwarnings("ignore:torch.*deprecated")
def test_pytorch_int8_is_the_workers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that it is taken off again
    (tmp_path / "factory.py").write_text(FACTORY)
    (tmp_path / "scaled_layer.py").write_text(LAYERS)
    source = {"kind": "python", "name": "make", "path": str(tmp_path / "factory.py"), "seed": 1}
    inputs = {"x": WEIGHTS.T.copy(), "scale": np.ones(4, np.float32)}
    job = job_of("torch", "cpu", "int8", {}) | {
        "threads": None,
        "model": {"source": {**source, "keywords": ["scale"]}},
        "groups": [[{"name": name} for name in inputs]],
    }
    worker = load_backend("torch")(Job(tmp_path, **job))
    worker.load()
    worker.prepare()
    worker.set_inputs(inputs)
    worker.execute()
    [(_, expected)] = worker.named(worker.get_outputs())

    results = example().results()
    text = script.script(
        job, results.cells[0], results.runs[0].settings, results.workloads[0].groups
    )
    (tmp_path / "run.py").write_text(text)
    with patch.dict(os.environ):
        infer = runpy.run_path(str(tmp_path / "run.py"))["load"]()()
    np.testing.assert_array_equal(infer(inputs)[0], expected)
