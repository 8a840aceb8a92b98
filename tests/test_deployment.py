"""`pick --out` on real results: the script runs by itself, and as the worker did."""

import errno
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from unittest.mock import Mock, patch

import numpy as np
import pytest
from jobs import backend_of
from servers import serving
from support import harness, onnx_model, require, run_matrix, run_script, tiny_onnx, write_matrix

from harness.build.cells import Answering
from harness.commands.deploy import deploy_winners
from harness.deploy.deployment import Deployment
from harness.deploy.script import write_code
from harness.errors import BadInputError
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.job import Model, Recipe
from harness.quality.records import Check
from harness.results.records import GroupInfo
from harness.results.summary import load
from harness.system.lock import machine_reserved
from harness.system.progress import Progress
from harness.workloads.forward.spec import WORKLOAD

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
    deploy_winners([measured], results, [cell], tmp_path, True, Progress())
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


@pytest.mark.slow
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


def script_of(job, folder):
    """The globals of the script for a job, and the variables that it sets."""
    column = Mock(model="net", workload=WORKLOAD, plan={}, method=Settings(), answering=Answering())
    column.groups = [Mock(info=GroupInfo(dims={}))]
    cell = Mock(target=Target(runtime=job.runtime), **{"artifact.fixed_batch": False})
    write_code(folder, Deployment(column, cell, None, Check(), {}), job)
    with patch.dict(os.environ, clear=True), patch.object(sys, "path", [*sys.path]):
        return runpy.run_path(str(folder / "run.py")), dict(os.environ)


def keys_of(precision, options):
    tensor = {"name": "x", "dtype": "float32", "shape": [1, 8]}
    model = Model("model.onnx", dims={"batch": 1}, shapes={"x": [-1, 8]})
    cell = {"index": 1, "threads": 3, "precision": precision, "options": options}
    return {**cell, "model": model, "groups": [[tensor]]}


@pytest.mark.parametrize("precision", ["fp32", "auto", "tf32", "fp16", "int8"])
@pytest.mark.parametrize("device", ["cpu", "cuda", "tensorrt", "directml", "coreml", "webgpu"])
def test_onnx_runtime_settings_are_the_workers(tmp_path, monkeypatch, device, precision):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)
    key = "session.disable_prepacking"
    options = {"optimization_level": "disable", key: True, "other": 2}
    worker = backend_of("ort", device, **keys_of(precision, options))
    deployed, variables = script_of(worker.job, tmp_path)
    with patch("onnxruntime.InferenceSession", side_effect=InterruptedError) as created:
        for load_model in (worker.load, deployed["load"]):
            with pytest.raises(InterruptedError):
                load_model()

    def given(call):
        _, options, providers = call.args
        numbers = options.intra_op_num_threads, options.enable_mem_pattern
        entry = options.get_session_config_entry(key)
        return providers, options.graph_optimization_level.name, entry, numbers, call.kwargs

    theirs, ours = map(given, created.call_args_list)
    assert ours == theirs
    assert ours[1:4] == ("ORT_DISABLE_ALL", "1", (3, device != "directml"))
    assert worker.job.settings["environment"].items() <= variables.items()
    assert variables["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16", "bf16", "int8"])
@pytest.mark.parametrize(("device", "concurrency"), [("cpu", None), ("cpu", 4), ("gpu", 1)])
def test_openvino_settings_are_the_workers(tmp_path, device, concurrency, precision):
    keys = keys_of(precision, {"NUM_STREAMS": 2, "ENABLE_CPU_PINNING": False})
    worker = backend_of("openvino", device, concurrency=concurrency, **keys)
    deployed, _ = script_of(worker.job, tmp_path)
    with patch("openvino.Core") as core:
        deployed["load"]()
    assert core().compile_model.call_args.args[1:] == (worker._device, worker.properties())
    assert deployed["SHAPES"] == worker.job.model.shapes


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it confines a process to a CPU")
@pytest.mark.slow
def test_the_script_has_the_measuring_machines_threads_and_its_paths(tmp_path):
    require(len(os.sched_getaffinity(0)) > 1, "it needs two CPUs")
    one_cpu = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    options = {"CACHE_DIR": str(tmp_path / "compiled")}
    target = {"name": "cached", "runtime": "openvino", "options": options}
    matrix = write_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=[target])

    def deployed(name, measuring, picking):
        assert harness("run", matrix, "--out", tmp_path / name, **measuring).code == 0
        assert harness("pick", tmp_path / name, "--out", tmp_path / name / "d", **picking).code == 0
        stored = load(tmp_path / name).cell().settings["properties"]
        applied = runpy.run_path(str(tmp_path / name / "d/run.py"))["PROPERTIES"]
        assert stored["CACHE_DIR"] == "<CACHE_DIR>"
        assert applied == stored | options
        return applied.get("INFERENCE_NUM_THREADS")

    assert deployed("confined", one_cpu, {}) == "1"
    assert deployed("free", {}, one_cpu) != "1"


@pytest.mark.filterwarnings("ignore:torch.*deprecated")
def test_pytorch_int8_is_the_workers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that it is taken off again
    (tmp_path / "factory.py").write_text(FACTORY)
    (tmp_path / "scaled_layer.py").write_text(LAYERS)
    recipe = Recipe(
        "python", "make", path=str(tmp_path / "factory.py"), seed=1, keywords=("scale",)
    )
    inputs = {"x": WEIGHTS.T.copy(), "scale": np.ones(4, np.float32)}
    group = [{"name": name, "dtype": "float32", "shape": []} for name in inputs]
    worker = backend_of("torch", precision="int8", model=Model(recipe=recipe), groups=[group])
    worker.load()
    worker.prepare()
    worker.set_inputs(inputs)
    worker.execute()
    [(_, expected)] = worker.named(worker.get_outputs())

    infer = script_of(worker.job, tmp_path)[0]["load"]()()
    np.testing.assert_array_equal(infer(inputs)[0], expected)


def script(folder, *arguments):
    command = [sys.executable, folder / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def tiny_results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return run_matrix(folder, models=[tiny_onnx(folder)], targets=["ort-cpu"]).out


def test_the_folder_tells_what_it_is_and_needs_only_the_smallest_wheels(tiny_results, tmp_path):
    done = harness("pick", tiny_results, "--out", tmp_path / "out")
    assert "which answers as the measured cell did" in done.stderr
    wheels = re.findall(r"^[\w-]+", (tmp_path / "out/requirements.txt").read_text(), re.MULTILINE)
    assert "onnxruntime" in wheels
    assert not {"onnxruntime-gpu", "torch", "pillow", "tokenizers"} & set(wheels)
    copied = {file.stem for file in (tmp_path / "out").glob("harness_*/**/*.py")}
    assert not {"image", "audio", "text", "greedy", "detection"} & copied
    readme = (tmp_path / "out/README.md").read_text(encoding="utf-8")
    assert load(tiny_results).machines[0].cpu in readme
    assert "without preprocessing, a queue or HTTP" in readme


def test_the_check_fails_once_the_model_answers_otherwise(tiny_results, tmp_path):
    assert harness("pick", tiny_results, "--out", tmp_path).code == 0
    assert script(tmp_path, "--check").returncode == 0
    text = "tiny (float[batch,8] x) => (float[batch,4] y) { h = MatMul(x, w)  y = Tanh(h) }"
    onnx_model(tmp_path / "model/tiny.onnx", text, w=WEIGHTS * np.float32(1.05))
    failed = script(tmp_path, "--check")
    assert (failed.returncode, "differ from the measured ones" in failed.stderr) == (1, True)


def test_a_folder_that_fails_its_check_is_not_written(tiny_results, tmp_path):
    records = [json.loads(line) for line in (tiny_results / "journal.jsonl").open()]
    for sketch in (s for record in records for s in record.get("sketches", {}).values()):
        sketch[0][0] += 1
    results = shutil.copytree(tiny_results, tiny_results.with_name("altered"))
    (results / "journal.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    done = harness("pick", results, "--out", tmp_path / "out")
    assert (done.code, "fails its check" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_while_another_command_measures_the_folder_is_written_unchecked(tiny_results, tmp_path):
    with machine_reserved(Progress()):
        done = harness("pick", tiny_results, "--out", tmp_path / "out")
    assert (done.code, "unchecked, since another command" in done.stderr) == (0, True)
    assert script(tmp_path / "out", "--check").returncode == 0


def test_a_full_disk_leaves_no_half_of_a_folder(tiny_results, tmp_path):
    results, full = load(tiny_results), OSError(errno.ENOSPC, "No space left on device")
    with (
        patch("harness.commands.deploy.write_guide", side_effect=full),
        pytest.raises(BadInputError, match="No space left"),
    ):
        deploy_winners([tiny_results], results, results.cells, tmp_path / "out", False, Progress())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_dockerfiles_steps_give_a_healthy_server_in_a_fresh_environment(tiny_results, tmp_path):
    """A new environment stands in for its base image."""
    app = tmp_path / "app"
    assert harness("pick", tiny_results, "--out", app).code == 0
    steps = (app / "Dockerfile").read_text()
    assert re.search(r"^FROM python:[\d.]+-slim$(?s:.*)^USER 1000$", steps, re.MULTILINE)
    [install] = re.findall(r"^RUN pip (.*)", steps, re.MULTILINE)
    health, start = map(json.loads, re.findall(r"CMD (\[.*)", steps))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = shutil.which("python", path=f"{tmp_path}/venv/bin{os.pathsep}{tmp_path}/venv/Scripts")
    installed = subprocess.run(
        [python, "-m", "pip", *install.split()], cwd=app, capture_output=True
    )
    require(installed.returncode == 0, f"pip failed: {installed.stderr[-500:]}")
    assert start[1:] == ["serve.py", "--host", "0.0.0.0", "--port", "8000"]
    with serving(app, python=python) as server:  # on the loopback address, and any free port
        probe = [python, "-c", health[2].replace("8000", str(server.port))]
        assert subprocess.run(probe).returncode == 0
        status, reply = server.post("/predict", {"input": [1.0] * 8})
        assert status == 200
        np.testing.assert_allclose(reply["answer"], np.tanh(WEIGHTS.sum(0)), rtol=1e-5)
    assert subprocess.run(probe, capture_output=True).returncode == 1
