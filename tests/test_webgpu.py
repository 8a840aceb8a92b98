"""ONNX Runtime's WebGPU provider on a software adapter: an accelerator's path with no GPU."""

import os
import re

import numpy as np
import pytest
from support import onnx_model, require, run_matrix

from harness.runtimes.ort import gpus as adapters

WEBGPU = {"name": "gpu", "runtime": "ort", "device": "webgpu", "packages": ["onnxruntime-webgpu"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    software = "lvp_icd" in os.environ.get("VK_ICD_FILENAMES", "")
    require(software, "needs Mesa's software Vulkan driver: see .ci/toolchains")
    return tmp_path_factory.mktemp("webgpu")


@pytest.fixture(scope="module")
def grid(folder):
    signature = "g (float[batch,4,4] x) => (float[batch] y)"
    graphs = {  # WebGPU has no Det
        "mixed": f"{signature} {{ h = Tanh(x)  y = Det(h) }}",
        "foreign": f"{signature} {{ y = Det(x) }}",
        "plain": "g (float[batch,4] x) => (float[batch,4] y) { y = Tanh(x) }",
    }
    models = [onnx_model(folder / f"{name}.onnx", text) for name, text in graphs.items()]
    return run_matrix(folder, models=models, targets=[WEBGPU], batch_sizes=[2])


@pytest.mark.extended
def test_the_grid_says_that_the_adapter_is_software(grid):
    actual = grid.cell("gpu", model="plain")["actual"]
    assert (actual["device"], actual["device_name"]) == ("webgpu:0", "software adapter: llvmpipe")
    assert re.search(r"software\s+adapter:\s+llvmpipe", grid.stdout)


@pytest.mark.extended
def test_counts_the_operators_left_on_the_cpu(grid):
    plain, mixed = grid.cell("gpu", model="plain"), grid.cell("gpu", model="mixed")
    assert (plain["status"], mixed["status"]) == ("ok", "ok")
    assert plain["actual"]["cpu_operators"] == {}
    assert mixed["actual"]["cpu_operators"] == {"Det": 1}


@pytest.mark.extended
def test_a_model_wholly_on_the_cpu_gets_no_time(grid):
    cell = grid.cell("gpu", model="foreign")
    assert (cell["status"], cell["mean_ms"]) == ("unsupported", None)


@pytest.mark.extended
def test_a_run_lasts_until_the_device_has_finished(folder):
    """No machine does half a GFLOP in software within 1 ms. Submitting it takes 0.05 ms."""
    text = "g (float[batch,1024] x) => (float[batch,1024] y) { y = MatMul(x, w) }"
    weights = np.random.default_rng(0).random((1024, 1024), np.float32)
    model = onnx_model(folder / "heavy.onnx", text, w=weights)
    done = run_matrix(
        folder, models=[model], targets=[WEBGPU], batch_sizes=[256], mode="inference_only"
    )
    cell = done.cell("gpu")
    assert cell["status"] == "ok", cell["reason"]
    assert min(cell["trials"][0]["samples_ns"]) > 1e6


@pytest.mark.extended
def test_no_adapter_is_unavailable(folder):
    model = onnx_model(folder / "one.onnx", "g (float[1] x) => (float[1] y) { y = Tanh(x) }")
    no_driver = {"VK_ICD_FILENAMES": str(folder / "absent.json")}
    cell = run_matrix(folder, models=[model], targets=[WEBGPU], env=no_driver).cell("gpu")
    assert cell["status"] == "unavailable"
    assert "no GPU for WebGpuExecutionProvider" in cell["reason"]


INTEGRATED, DISCRETE, SOFTWARE = (1, "Iris"), (2, "Radeon"), (4, "llvmpipe (LLVM 20, 256 bits)")


@pytest.mark.parametrize(
    ("present", "low_power", "expected"),
    [
        ([SOFTWARE, INTEGRATED, DISCRETE], False, {0: "Radeon"}),
        ([SOFTWARE, DISCRETE, INTEGRATED], True, {0: "Iris"}),
        ([SOFTWARE, (3, "Virtio")], False, {0: None}),
        ([DISCRETE, DISCRETE], False, {0: "Radeon"}),
        ([DISCRETE, (2, "GeForce")], False, {0: None}),
        ([], False, {}),
    ],
)
def test_names_an_adapter_only_when_the_choice_is_certain(present, low_power, expected):
    assert adapters.predict_adapter(present, low_power) == expected
