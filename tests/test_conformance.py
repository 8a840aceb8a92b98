"""What every target must do, whatever its runtime, device and host language.

Each target runs the same model through the real command: in both modes, on a shape sequence.
`pytest tests/test_conformance.py --target NAME` runs it on any other, such as a plug-in's.
"""

import importlib.util
import json
import os
import shutil

import pytest
from support import convolutional_onnx, require, run_matrix

from harness import registry
from harness.matrix.targets import parse_shorthand

RUNS = 5
LENGTHS = (4, 9)
EXTENDED = pytest.mark.extended
FACTORY = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.head = torch.nn.Linear(8, 5)

    def forward(self, image, bias):
        features = self.conv(image).relu()
        return self.head(features.mean((2, 3))) + bias, features
"""


def target(runtime, device, host="python", marks=(), **keys):
    name = "-".join(filter(None, [runtime, device, host != "python" and host]))
    spec = {"name": name, "runtime": runtime, "device": device, "host": host, **keys}
    return pytest.param(spec, id=spec["name"], marks=marks)


ACCELERATORS = [
    *(("torch", device) for device in ("cuda", "mps", "xpu")),
    *(("ort", device) for device in ("cuda", "tensorrt", "directml", "coreml")),
    *(("openvino", device) for device in ("gpu", "npu")),
]
NATIVE_ACCELERATORS = [
    *(("ort", device, host) for device in ("cuda", "directml") for host in ("cpp", "csharp")),
    ("openvino", "gpu", "cpp"),
]
TARGETS = [
    *(target(runtime, "cpu", threads=1) for runtime in ("torch", "ort", "openvino")),
    target("ort", "cpu", "cpp", EXTENDED, threads=1),
    target("ort", "cpu", "csharp", EXTENDED, threads=1),
    target("openvino", "cpu", "cpp", EXTENDED, threads=1),
    target("onert", "cpu", marks=EXTENDED),
    *(target(runtime, "cpu", marks=EXTENDED, threads=1) for runtime in ("litert", "executorch")),
    target("torch", "cpu", marks=EXTENDED, name="torch-cpu-aot", threads=1, options={"aot": True}),
    target("ort", "webgpu", marks=EXTENDED, packages=["onnxruntime-webgpu"]),
    target(
        "torch",
        "cuda",
        marks=[pytest.mark.gpu, EXTENDED],
        name="torch-cuda-aot",
        options={"aot": True},
    ),
    *(target(*parts, marks=pytest.mark.gpu) for parts in ACCELERATORS),
    *(target(*parts, marks=[pytest.mark.gpu, EXTENDED]) for parts in NATIVE_ACCELERATORS),
]


def pytest_generate_tests(metafunc):
    named = [target(**parse_shorthand(name)) for name in metafunc.config.option.target or []]
    metafunc.parametrize("spec", named or TARGETS, indirect=True)


def is_worth_trying(spec):
    if spec["device"] == "webgpu":
        return bool(os.environ.get("VK_ICD_FILENAMES"))
    if spec["runtime"] == "onert":
        return bool(importlib.util.find_spec("tico"))
    return spec["host"] != "cpp" or bool(shutil.which("cmake"))


@pytest.fixture(scope="module")
def grids(request, tmp_path_factory):
    """One run a mode, of every selected target at once, so that they are also interleaved.

    So the first test's set-up pays for every host's build and every runtime's environment.
    """
    folder = tmp_path_factory.mktemp("conformance")
    (folder / "net.py").write_text(FACTORY)
    selected = [
        item.callspec.params["spec"] for item in request.session.items if item.path == request.path
    ]
    specs = list({spec["name"]: spec for spec in selected if is_worth_trying(spec)}.values())

    def model(name, width, **keys):
        inputs = {"image": ["batch", 3, 6, width], "bias": ["batch", 5]}
        if importlib.util.find_spec("torch"):
            return {"name": name, "python": "net.py:Net", "inputs": inputs, **keys}
        return {"name": name, "onnx": convolutional_onnx(folder), "inputs": inputs, **keys}

    sequence = [{"width": width} for width in LENGTHS]
    models = [model("fixed", 6), model("sequence", "width", data_shapes=sequence)]
    keys = {"models": models, "targets": specs, "batch_sizes": [3], "runs": RUNS}
    return {mode: run_matrix(folder, mode=mode, **keys) for mode in ("full", "inference_only")}


@pytest.fixture
def spec(request):
    require(is_worth_trying(request.param), "its extra, toolchain or Vulkan driver is missing")
    return request.param


@pytest.fixture(params=["full", "inference_only"])
def mode(request):
    return request.param


def cells_of(grid, spec, model):
    """Several, on a machine with several kinds of GPU."""
    cells = [
        cell
        for cell in grid.cells
        if cell["model"] == model
        and cell["target"].replace(f":{cell['spec']['device'].partition(':')[2]}", "")
        == spec["name"]
    ]
    assert cells
    absent = [cell["reason"] for cell in cells if cell["status"] == "unavailable"]
    if len(absent) == len(cells):
        if spec["device"] not in ("cpu", "webgpu"):
            pytest.skip(absent[0])
        assert spec["host"] != "python" or spec["device"] != "cpu", absent[0]
        require(False, absent[0])
    return [cell for cell in cells if cell["status"] != "unavailable"]


def test_measures_checks_and_reads_back(grids, spec, mode):
    for cell in cells_of(grids[mode], spec, "fixed"):
        assert cell["status"] == "ok", cell["reason"]
        actual, [trial] = cell["actual"], cell["trials"]
        if actual["device"] is None:  # a runtime that does not tell must have been told
            assert spec["device"] in json.dumps(cell["settings"])
            assert spec["runtime"] not in ("torch", "ort", "openvino")
        else:
            assert actual["device"].partition(":")[0] == spec["device"]
        assert actual["host"] == spec["host"]
        assert actual["version"][0].isdigit()
        if spec["device"] not in ("npu", "coreml"):  # one has no fp32, and the other will not say
            assert actual["precision"] == "fp32"
            assert cell["error"] < 1e-5
        if "threads" in spec and spec["runtime"] == "ort":  # test_hosts.py counts them
            assert (actual["threads"], cell["settings"]["intra_op_num_threads"]) == (None, 1)
        elif "threads" in spec and spec["runtime"] == "litert":
            assert (actual["threads"], cell["settings"]["num_threads"]) == (None, 1)
        elif "threads" in spec:
            assert actual["threads"] == 1

        samples = trial["samples_ns"]
        assert len(samples) == RUNS
        assert all(isinstance(sample, int) and sample > 0 for sample in samples)
        assert cell["mean_ms"] == pytest.approx(sum(samples[-2:]) / 2e6)
        assert trial["phases_ms"]["first_run"] == pytest.approx(samples[0] / 1e6)
        for phase in ("import", "load", "prepare"):
            assert (trial["phases_ms"][phase] is None) == (phase in cell["combined"])
        assert trial["cold_start_ms"] > sum(filter(None, trial["phases_ms"].values()))
        if mode == "inference_only":
            assert cell["execute_ms"] == pytest.approx(cell["mean_ms"])
        elif "io" in cell["combined"]:
            assert cell["io_ms"] is None
        else:
            assert min(cell["io_ms"], cell["execute_ms"]) > 0
            assert cell["io_ms"] + cell["execute_ms"] == pytest.approx(cell["mean_ms"])

        rss = trial["rss_bytes"]
        assert 1e6 < rss["baseline"] <= rss["peak"] * 1.02  # the kernel's counters lag a little
        assert all(
            1e6 < rss[phase] <= rss["peak"] * 1.02 for phase in ("load", "prepare", "execute")
        )


def has_static_shapes(spec):
    loads = registry.runtime(spec["runtime"]).formats
    return (
        spec["device"] == "npu"
        or "aot" in spec.get("options", {})
        or registry.formats()[loads[0]].static
    )


def test_cycles_through_a_shape_sequence(grids, spec, mode):
    for cell in cells_of(grids[mode], spec, "sequence"):
        if has_static_shapes(spec):
            assert (cell["status"], cell["mean_ms"]) == ("unsupported", None), cell["reason"]
            assert "shape" in cell["reason"]
            continue
        assert cell["status"] == "ok", cell["reason"]
        assert cell["error"] is not None
        samples = cell["trials"][0]["samples_ns"]
        assert len(samples) == RUNS * len(LENGTHS)
        assert [shape["dims"] for shape in cell["shapes"]] == [{"width": n} for n in LENGTHS]
        for number, shape in enumerate(cell["shapes"]):
            assert shape["mean_ms"] == pytest.approx(sum(samples[number::2][-2:]) / 2e6)
