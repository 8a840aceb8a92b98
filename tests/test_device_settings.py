"""The settings and the diagnoses of devices that are not at hand, as data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pynvml
import pytest
from journals import MB, Synthetic, rss
from support import onnx_model, tiny_onnx

import harness
from harness import registry
from harness.matrix.targets import Target
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import CellSpec, Conversion, SearchFacts
from harness.results.profiles.summary import outcome
from harness.results.recording import Recording
from harness.runtimes.ort.convert import convert
from harness.runtimes.ort.nvidia_faults import Installation, fault_in
from harness.runtimes.torch.backend import cuda_fault
from harness.system.hardware import gpus


def settings(runtime, device, options=None, **cell):
    checked = Target(runtime=runtime, device=device, options=options or {}).options
    return registry.resolve(runtime, CellSpec(device, options=checked, **cell))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "NO"), ({"ALLOW_AUTO_BATCHING": True}, "YES"), ({"AUTO_BATCH_TIMEOUT": 5}, None)],
)
def test_openvino_batches_by_itself_only_when_asked(options, expected):
    properties = settings("openvino", "gpu", options, clients=4)["properties"]
    assert properties["PERFORMANCE_HINT"] == "THROUGHPUT"
    assert properties.get("ALLOW_AUTO_BATCHING") == expected


def test_tensorrt_keeps_fp32_free_of_tf32_and_enables_int8():
    assert settings("ort", "tensorrt")["environment"]["NVIDIA_TF32_OVERRIDE"] == "0"
    assert (
        "NVIDIA_TF32_OVERRIDE" not in settings("ort", "tensorrt", precision="auto")["environment"]
    )
    int8 = settings("ort", "tensorrt", precision="int8")
    assert int8["providers"][0]["options"]["trt_int8_enable"] == "True"
    assert int8["conversion"] == {"symmetric": True}


def test_int8_for_tensorrt_is_signed_and_has_no_zero_point(tmp_path):
    class Batches(list):
        note = "random"

    sizes = {"image": [2, 3, 6, 6]}
    normal = np.random.default_rng(0).standard_normal
    batches = Batches([{name: normal(size, np.float32) for name, size in sizes.items()}])
    (out := tmp_path / "out").mkdir()
    text = """net (float[2,3,6,6] image) => (float[2,8,2,2] y) {
        hidden = Conv(image, first, bias)  y = Conv(hidden, second, bias)
    }"""
    shapes = {"first": (8, 3, 3, 3), "second": (8, 8, 3, 3), "bias": 8}
    weights = {name: normal(shape, np.float32) for name, shape in shapes.items()}
    path = onnx_model(tmp_path / "m.onnx", text, **weights)
    task = Conversion(path, out, "int8", sizes, batches, {"symmetric": True})
    graph = onnx.load(file := convert(task).file).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zeros
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)

    def has_int32_bias(session_config):
        """Look at the graph as TensorRT is given it, which is after the basic passes."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "given.onnx")
        for key, value in session_config.items():
            options.add_session_config_entry(key, value)
        onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        weights = onnx.load(tmp_path / "given.onnx").graph.initializer
        return any(tensor.data_type == onnx.TensorProto.INT32 for tensor in weights)

    own = {"optimization.disable_specified_optimizers": "ConstantSharing"}
    assert has_int32_bias({})
    for options in ({}, own):
        assert not has_int32_bias(
            settings("ort", "tensorrt", options, precision="int8")["session_config"]
        )


def test_tensorrt_keeps_its_norms_in_fp32():
    options = settings("ort", "tensorrt", precision="fp16")["providers"][0]["options"]
    assert options["trt_layer_norm_fp32_fallback"] == "True"


@pytest.mark.parametrize(("device", "cause"), [("tensorrt", "rebuild"), ("coreml", "empty cache")])
def test_a_generation_is_refused_where_its_cache_cannot_grow(device, cause):
    with pytest.raises(UnsupportedError, match=cause):
        settings("ort", device, generates=True)


@pytest.mark.parametrize(
    ("device", "generates", "expected"),
    [("coreml", False, {"fp16"}), ("cuda", True, {"fp16", "tf32", "int8", "int4"})],
)
def test_the_precisions_that_tune_tries(device, generates, expected):
    facts = SearchFacts(device, on_cpu=False, generates=generates)
    assert {v.precision for v in registry.runtime("ort").search_space(facts).precisions} == expected


@pytest.mark.parametrize(
    ("device", "operator"), [("cpu", "DynamicQuantizeLinear"), ("cuda", "MatMulNBits")]
)
def test_a_transformers_default_int8_uses_an_operator_of_the_device(tmp_path, device, operator):
    text = """net (float[4,128] x) => (float[4,128] y) {
        keys = MatMul(x, w)  turned = Transpose(keys)  scores = MatMul(x, turned)
        attention = Softmax(scores)  y = MatMul(attention, x)
    }"""
    w = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    options = settings("ort", device, precision="int8")["conversion"]
    (out := tmp_path / "out").mkdir()
    task = Conversion(onnx_model(tmp_path / "m.onnx", text, w=w), out, "int8", {}, [], options)
    types = {node.op_type for node in onnx.load(convert(task).file).graph.node}
    assert types & {"DynamicQuantizeLinear", "MatMulNBits"} == {operator}


@pytest.mark.parametrize("method", ["entropy", "percentile"])
def test_calibration_does_not_depend_on_the_order_of_samples(tmp_path, method):
    class Batches(list):
        note = "given"

    normal = np.random.default_rng(0).standard_normal
    batches = [{"x": normal((20_000, 8), np.float32) * scale} for scale in (0.1, 1, 1, 1, 1, 1, 1)]
    batches[-1]["x"][0, 0] = 120

    def scales(order):
        (out := tmp_path / str(order)).mkdir()
        options = {"quantization": "static", "calibration": method}
        task = Conversion(tiny_onnx(tmp_path), out, "int8", {}, Batches(batches[::order]), options)
        weights = onnx.load(convert(task).file).graph.initializer
        return {
            t.name: onnx.numpy_helper.to_array(t).tolist() for t in weights if "scale" in t.name
        }

    assert (found := scales(1)) == scales(-1)
    assert found["x_scale"] < 0.6 * 120 / 255  # so the outlier is clipped


def test_unknown_memory_on_a_device_meets_no_budget():
    run = Synthetic()
    run.cell("ort-cpu", 20, rss_bytes=rss(400))
    run.cell("ort-cuda", 2, rss_bytes=rss(100))
    run.cell("torch-cuda", 3, rss_bytes=rss(100), device_memory_bytes=900 * MB)
    results = run.results()
    assert harness.pick(results, "memory").target == "ort-cpu"
    assert harness.pick(results, max_memory="2GB").target == "torch-cuda"
    assert "memory on the device is unknown" in results.cell(target="ort-cuda").notes[0]


@pytest.mark.parametrize("cpus", [8, 64])
def test_onnx_runtimes_clients_and_their_one_pool_fill_the_machine(cpus):
    facts = SearchFacts(cpus=cpus, cores=cpus, throughput=True)
    variants = registry.runtime("ort").search_space(facts).settings[0]
    busy = {v.concurrency + v.threads - 1 for v in variants if v.concurrency}
    assert busy == {cpus}


def test_executorchs_clients_are_said_to_take_turns_and_are_not_searched():
    runtime = registry.runtime("executorch")
    variants = runtime.search_space(SearchFacts(cpus=8, cores=8, throughput=True)).settings[0]
    assert {variant.concurrency for variant in variants} == {None}
    assert (runtime.notes(1), "one at a time" in runtime.notes(2)[0]) == ([], True)


@pytest.mark.parametrize("value", [True, "true", "True", 1])
def test_coreml_gets_a_true_option_as_1(value):
    [provider] = settings("ort", "coreml", {"RequireStaticInputShapes": value})["providers"]
    assert provider["options"]["RequireStaticInputShapes"] == "1"


def test_directml_captures_its_graph_by_a_session_key_and_binds_to_device_0():
    capture = {"enable_graph_capture": True}
    found = settings("ort", "directml", capture, index=1, inference_only=True)
    assert found["session_config"]["ep.dml.enable_graph_capture"] == "1"
    assert found["providers"][0]["options"] == {"device_id": "1"}
    assert found["binding"] == {"device_type": "dml", "device_id": 0}
    with pytest.raises(UnsupportedError, match="inference_only"):
        settings("ort", "directml", capture)


@pytest.mark.parametrize(
    ("cpu", "engine"), [("arm64", "qnnpack"), ("aarch64", "qnnpack"), ("x86_64", None)]
)
def test_torchs_int8_engine(cpu, engine):
    assert (
        settings("torch", "cpu", precision="int8", architecture=cpu)["quantized_engine"] == engine
    )


def test_mps_takes_one_client():
    with pytest.raises(UnsupportedError, match="several threads"):
        settings("torch", "mps", clients=2)


def test_one_nvml_error_costs_one_field_or_one_gpu(monkeypatch):
    def answer(*values):
        def query(index):
            if values[index] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
            return values[index]

        return query

    queries = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": answer(0, None, 2),
        "DeviceGetName": answer("A100", None, "L4"),
        "DeviceGetMemoryInfo": answer(None, None, SimpleNamespace(total=24)),
    }
    for name, query in queries.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", query)
    found = [(gpu.name, gpu.driver, gpu.memory_bytes) for gpu in gpus.installed()[:2]]
    assert found == [("A100", "580.1", None), ("L4", "580.1", 24)]


WORKING = Installation("1.32.0", needs=13, driver=13, torch=13, has_cuda=True, has_tensorrt=True)


@pytest.mark.parametrize(
    ("changes", "cause", "command"),
    [
        ({"driver": 12}, "the driver stops at CUDA 12", "driver to 580 or later, or pip install"),
        ({"has_cuda": False, "torch": 0}, "a CPU build", "onnxruntime-gpu[cuda,cudnn]==1.32.0"),
        ({"has_cuda": False, "torch": 12}, "a CUDA 12 build", "onnxruntime-gpu[cuda,cudnn]<1.27"),
        ({"has_tensorrt": False}, "no TensorRT 10", "pip install 'tensorrt-cu13-libs<11'"),
    ],
)
def test_names_what_keeps_onnx_runtime_from_an_nvidia_gpu(changes, cause, command):
    fault = fault_in(replace(WORKING, **changes), tensorrt=True)
    assert cause in str(fault)
    assert command in fault.remedy
    assert fault_in(WORKING, tensorrt=True) is None


def test_names_what_keeps_torch_from_an_nvidia_gpu():
    assert "CPU build" in str(cuda_fault(None, driver=13))
    assert "580" in cuda_fault("13.0", driver=12).remedy
    assert cuda_fault("12.8", driver=13) is cuda_fault(None, driver=None) is None


def test_a_profile_names_the_operators_that_it_could_not_time():
    data = {"runs": 1, "run_ns": 9, "outside_ns": {}, "nodes": [], "spans": [], "notes": []}
    assert "warnings" not in outcome(Recording(**data), 1)
    [warning] = outcome(Recording(**data, untimed=["stem", "head"]), 1)["warnings"]
    assert warning.code == "incomplete_profile"
    assert warning.message.endswith("stem, head")
