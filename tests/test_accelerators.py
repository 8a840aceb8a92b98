"""Our side of the calls to devices that may be absent: options, order and synchronisation."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnxruntime
import pytest
import torch
from jobs import job_of

from harness.formats.onnx.spec import PROBE_MODEL, PROBE_SHAPE
from harness.protocol.failures import UnavailableError, UnsupportedError, describe
from harness.protocol.job import Model, Recipe
from harness.runtimes.openvino import backend as openvino_backend
from harness.runtimes.ort import backend as ort_backend
from harness.runtimes.torch import backend as torch_backend
from harness.worker import loop
from harness.worker.cuda import CudaGpu, cuda_gpus
from harness.workloads.forward import client

X = {"x": np.ones(PROBE_SHAPE, np.float32)}


def job(runtime, device, **keys):
    tensor = {"name": "x", "dtype": "float32", "shape": list(PROBE_SHAPE)}
    model = Model(str(PROBE_MODEL), Recipe("python"), shapes={"x": list(PROBE_SHAPE)})
    return job_of(runtime, device, model=model, groups=[[tensor]], **keys)


def timed_calls(backend, spy, monkeypatch):
    """The names of the calls that one run makes, with a | for each reading of the clock."""
    backend.load()
    backend.prepare()
    timer = loop.Loop(client.ForwardClient(backend), [X])
    if backend.job.inference_only:  # whose first request fills the inputs
        timer.run(1, 0)
    spy.reset_mock()
    spy.clock.return_value = 0
    monkeypatch.setattr(client, "perf_counter_ns", spy.clock)
    timer.run(1, 0)
    names = [call[0].rpartition(".")[2] for call in spy.mock_calls]
    return " ".join("|" if name == "clock" else name for name in names if "__" not in name)


@pytest.fixture
def session(monkeypatch):
    """A stand-in for InferenceSession on which the first provider asked for starts."""
    spy = MagicMock()

    def create(path, options, providers, **keywords):
        spy.asked = SimpleNamespace(options=options, providers=providers, keywords=keywords)
        spy.get_providers.return_value = [name for name, _ in providers]
        settings = {name: {k: str(v) for k, v in given.items()} for name, given in providers}
        spy.get_provider_options.return_value = settings
        return spy

    spy.get_inputs.return_value = []
    spy.get_outputs.return_value = [SimpleNamespace(name="y", type="tensor(float)")]
    monkeypatch.setattr(onnxruntime, "InferenceSession", create)
    monkeypatch.setattr(onnxruntime, "preload_dlls", spy.preload_dlls, raising=False)
    monkeypatch.setattr(ort_backend, "cuda_gpus", lambda: [CudaGpu("A", False), CudaGpu("B", True)])
    return spy


def loaded(device, **keys):
    backend = ort_backend.OnnxRuntime(job("ort", device, **keys))
    backend.load()
    return backend


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_real_silent_fallback_is_unavailable():
    if cuda_gpus():
        pytest.skip("CUDA does not fall back where there is a GPU")
    if onnxruntime.__version__.startswith("1.24."):
        pytest.skip("this release raises where it cannot check the GPU's index")
    with pytest.raises(UnavailableError, match="fell back to the CPU"):
        loaded("cuda")


@pytest.mark.parametrize(
    ("precision", "sent", "ran"),
    [
        ("fp32", {"use_tf32": "0"}, "fp32"),
        ("tf32", {"use_tf32": "1"}, "tf32"),
        ("auto", {}, "tf32"),
    ],
)
def test_ort_cuda_options_and_read_back(session, precision, sent, ran):
    actual = loaded("cuda", index=1, precision=precision).read_back()
    assert session.asked.providers == [("CUDAExecutionProvider", {"device_id": "1", **sent})]
    assert session.asked.keywords == {"enable_fallback": False}
    assert session.mock_calls[0][0] == "preload_dlls"
    assert (actual.device, actual.device_name, actual.precision) == ("cuda:1", "B", ran)


def test_int8_computes_in_floats_on_cuda_and_not_on_tensorrt(session):
    def ran(device):
        quantised = job("ort", device, index=0, precision="int8")
        backend = ort_backend.OnnxRuntime(
            replace(quantised, model=replace(quantised.model, precision="int8"))
        )
        backend.load()
        return backend.read_back().precision

    assert (ran("cuda"), ran("tensorrt")) == ("fp32", "int8")
    nodes = [SimpleNamespace(op_type="MatMulNBits")]
    on_cuda = SimpleNamespace(ep_name="CUDAExecutionProvider", get_nodes=lambda: nodes)
    session.get_provider_graph_assignment_info.return_value = [on_cuda]
    assert ran("cuda") == "int8"  # which reads its weights as they are stored


def test_tf32_on_an_older_gpu_reads_fp32(session):
    assert loaded("cuda", index=0, precision="tf32").read_back().precision == "fp32"


def test_tensorrt_is_followed_by_cuda_on_the_same_gpu(session):
    loaded("tensorrt", index=1, options={"trt_engine_cache_enable": True})
    assert session.asked.providers == [
        (
            "TensorrtExecutionProvider",
            {"device_id": "1", "trt_fp16_enable": "False", "trt_engine_cache_enable": "True"},
        ),
        ("CUDAExecutionProvider", {"device_id": "1", "use_tf32": "0"}),
    ]


def test_directml_gets_its_options_and_an_explicit_adapter(session):
    loaded("directml", index=0)
    assert session.asked.providers == [("DmlExecutionProvider", {"device_id": "0"})]
    assert session.asked.options.enable_mem_pattern is False
    assert session.asked.options.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    with pytest.raises(UnsupportedError, match="one request at a time"):
        loaded("directml", concurrency=2).prepare()


@pytest.mark.parametrize(
    ("device", "memory", "index"), [("cuda", "cuda", 1), ("directml", "dml", 0)]
)
def test_bound_runs_wait_for_the_device_inside_the_timed_span(
    session, monkeypatch, device, memory, index
):
    backend = ort_backend.OnnxRuntime(job("ort", device, index=1, mode="inference_only"))
    assert (
        timed_calls(backend, session, monkeypatch) == "| run_with_iobinding synchronize_outputs |"
    )
    backend.set_inputs(X)
    session.io_binding().bind_output.assert_called_once_with(
        "y", device_type=memory, device_id=index
    )
    assert session.io_binding().mock_calls[-1][0] == "synchronize_inputs"


def test_operators_left_on_the_cpu(session):
    def part(provider, *types):
        nodes = [SimpleNamespace(op_type=name) for name in types]
        return SimpleNamespace(ep_name=f"{provider}ExecutionProvider", get_nodes=lambda: nodes)

    placement = session.get_provider_graph_assignment_info
    placement.return_value = [part("CUDA", "Conv"), part("CPU", "Det", "Det")]
    assert loaded("cuda").read_back().cpu_operators == {"Det": 2}
    placement.return_value = [part("CPU", "Det")]
    with pytest.raises(UnsupportedError, match="takes none"):
        loaded("cuda")


@pytest.fixture
def device_spy(monkeypatch):
    spy = MagicMock()
    spy.module.return_value = spy.result
    for name in ("cuda", "xpu", "mps"):
        monkeypatch.setattr(getattr(torch, name), "synchronize", spy.synchronize)
        monkeypatch.setattr(getattr(torch, name), "set_device", spy.set_device, raising=False)
    monkeypatch.setattr(
        torch,
        "from_numpy",
        lambda array: SimpleNamespace(to=spy.upload, is_floating_point=lambda: True),
    )
    monkeypatch.setattr(torch, "is_tensor", lambda value: True)
    monkeypatch.setattr(torch_backend.modules, "builder", lambda *_: lambda: spy.module)
    yield spy
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
@pytest.mark.parametrize(
    ("mode", "calls"),
    [
        ("full", "| upload synchronize | module synchronize | cpu |"),
        ("inference_only", "| module synchronize |"),
    ],
)
def test_torch_waits_for_the_device_inside_the_timed_span(
    device_spy, monkeypatch, device, mode, calls
):
    backend = torch_backend.Torch(job("torch", device, index=1, mode=mode))
    assert timed_calls(backend, device_spy, monkeypatch) == calls
    device_spy.synchronize.assert_called_with(
        *([] if device == "mps" else [torch.device(device, 1)])
    )


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", False), ("tf32", True)])
def test_torch_sets_both_tf32_switches(device_spy, precision, allowed):
    backend = torch_backend.Torch(job("torch", "cuda", precision=precision))
    backend.load()
    backend.prepare()
    assert torch.backends.cudnn.allow_tf32 is torch.backends.cuda.matmul.allow_tf32 is allowed


@pytest.mark.parametrize(
    ("layer", "shape", "tf32"),
    [(torch.nn.Linear(4, 4), (1, 4), False), (torch.nn.Conv1d(1, 1, 1), (1, 1, 4), True)],
)
def test_torchs_auto_is_tf32_only_with_a_convolution(monkeypatch, layer, shape, tf32):
    monkeypatch.setattr(torch_backend, "_is_ampere", lambda device: True)
    monkeypatch.setattr(torch_backend.modules, "builder", lambda *_: lambda: layer)
    backend = torch_backend.Torch(job("torch", "cpu", precision="auto"))
    backend.load()
    backend.prepare()
    backend.set_inputs({"x": np.ones(shape, np.float32)})
    with backend.thread_context():
        assert backend._uses_tf32() is tf32


def test_an_exported_program_makes_its_tensors_on_the_cells_device(tmp_path):
    class Positions(torch.nn.Module):
        def forward(self, x):
            return x + torch.arange(4, device=x.device)

    file = tmp_path / "net.pt2"
    torch.export.save(torch.export.export(Positions(), (torch.ones(4),)), file)
    module = torch_backend.modules.builder(Recipe("pt2", path=str(file)), torch.device("meta"))()
    assert module(torch.ones(4, device="meta")).device.type == "meta"


@pytest.mark.parametrize(
    ("keys", "name", "properties"),
    [
        ({"index": 1, "threads": 2}, "GPU.1", {"INFERENCE_PRECISION_HINT": "f32"}),
        ({"index": 0, "precision": "auto"}, "GPU", {}),
        (
            {"precision": "fp16", "options": {"NUM_STREAMS": 2}},
            "GPU",
            {"INFERENCE_PRECISION_HINT": "f16", "NUM_STREAMS": "2"},
        ),
    ],
)
def test_openvino_gpu_is_compiled_at_fixed_shapes_and_the_asked_precision(keys, name, properties):
    backend = openvino_backend.OpenVino(job("openvino", "gpu", **keys))
    backend.load()
    backend._core = core = MagicMock()
    backend.prepare()
    model, *given = core.compile_model.call_args.args
    assert given == [
        name,
        {"PERFORMANCE_HINT": "LATENCY", "ALLOW_AUTO_BATCHING": "NO", **properties},
    ]
    assert not model.is_dynamic()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        Exception("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"),
    ],
)
def test_each_runtimes_way_of_running_out_of_memory(error):
    assert describe(error)["status"] == "out_of_memory"
