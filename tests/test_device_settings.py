"""The settings and the diagnoses of devices that are not at hand, as data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pynvml
import pytest
from support import convolutional_onnx

from harness import registry
from harness.matrix.targets import Target
from harness.protocol.failures import UnsupportedError
from harness.protocol.runtime import CellSpec, Conversion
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

    sizes = {"image": [2, 3, 6, 6], "bias": [2, 5]}
    normal = np.random.default_rng(0).standard_normal
    batches = Batches([{name: normal(size, np.float32) for name, size in sizes.items()}])
    (out := tmp_path / "out").mkdir()
    task = Conversion(
        convolutional_onnx(tmp_path), out, "int8", sizes, batches, {"symmetric": True}
    )
    graph = onnx.load(convert(task).file).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zeros
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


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
