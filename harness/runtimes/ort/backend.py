"""ONNX Runtime on the CPU, CUDA, TensorRT, DirectML, CoreML and WebGPU."""

import ctypes
import platform
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from harness.formats.onnx.probe import PROBE_MODEL, PROBE_SHAPE
from harness.protocol.backend import Actual, Backend, Device
from harness.protocol.failures import RefusalError, UnavailableError, UnsupportedError, one_line
from harness.protocol.job import Job
from harness.runtimes.ort.gpus import cuda_gpus, directx_adapters, webgpu_adapters
from harness.worker.tensors import Array, Inputs, leaves, widen_bfloat16

ort.disable_telemetry_events()  # Windows builds ignore ORT_DISABLE_TELEMETRY

_CPU = "CPUExecutionProvider"
_PROVIDERS = {
    "cpu": _CPU,
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "directml": "DmlExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_REMEDIES = {
    "cuda": "install an NVIDIA driver and onnxruntime-gpu[cuda,cudnn]",
    "tensorrt": "install an NVIDIA driver, onnxruntime-gpu[cuda,cudnn] and TensorRT 10",
    "directml": "use Windows with a DirectX 12 GPU and onnxruntime-directml",
    "coreml": "use macOS with the onnxruntime wheel",
    "webgpu": "give the target `packages: [onnxruntime-webgpu]`, on a machine with a GPU driver",
}
_NVIDIA = ("cuda", "tensorrt")
_MEMORY = {"cuda": "cuda", "tensorrt": "cuda", "directml": "dml", "webgpu": "webgpu"}
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_SESSION_KEYS = ("session.", "optimization.", "mlas.")
_BFLOAT16 = 16  # in ONNX's numbering of element types


class OnnxRuntime(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.device in _NVIDIA and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        self._provider = _PROVIDERS[job.device]
        self._bfloat16 = {t["name"] for g in job.groups for t in g if t["dtype"] == "bfloat16"}
        self._binding: Any = None
        self._fence: _WebGpuFence | None = None
        self._feed: dict[str, Any] = {}
        self._result: Any = None

    @staticmethod
    def version() -> str:
        return str(ort.__version__)

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        if _PROVIDERS[kind] not in ort.get_available_providers():
            raise UnavailableError(
                f"this ONNX Runtime wheel has no {_PROVIDERS[kind]}", _REMEDIES[kind]
            )
        if kind == "cpu":
            return [Device()]
        found = [Device(index, name) for index, name in _gpu_names(kind).items()]
        if not found:
            raise UnavailableError(f"no GPU for {_PROVIDERS[kind]} was found", _REMEDIES[kind])
        return found

    @classmethod
    def try_kernel(cls, job: Job) -> None:
        backend = cls(replace(job, model={"path": str(PROBE_MODEL)}))
        backend.load()
        backend._session.run(None, {"x": np.ones(PROBE_SHAPE, np.float32)})

    def load(self) -> None:
        self._session = ort.InferenceSession(
            self.job.model["path"], self.session_options(), self._providers(), enable_fallback=False
        )
        self._session.disable_fallback()  # releases before 1.22 ignore the keyword
        # A provider that cannot start only logs a warning, and leaves a working CPU session.
        if self._provider not in self._session.get_providers():
            reason = f"{self._provider} did not start, and ONNX Runtime fell back to the CPU"
            raise UnavailableError(reason, _REMEDIES[self.job.device])
        if self.job.device != "webgpu":  # there it takes a second session, so it waits for `actual`
            self._refuse_if_all_on_cpu()

    def _refuse_if_all_on_cpu(self) -> None:
        placement = self._placement(self._session)
        if not placement or self._provider in placement:
            return
        if self.job.device == "webgpu":  # the record omits its operators: see if any are missing
            try:
                alone = ort.InferenceSession(self.job.model["path"], self.session_options(), [_CPU])
            except ort.capi.onnxruntime_pybind11_state.NotImplemented:
                return
            if self._placement(alone) != placement:
                return
        raise UnsupportedError(f"{self._provider} takes none of this model's operators")

    def session_options(self) -> Any:
        job, options = self.job, ort.SessionOptions()
        level = _LEVELS[job.options.get("optimization_level", "all")]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        options.intra_op_num_threads = job.threads or 0
        for name, size in job.dims.items():
            options.add_free_dimension_override_by_name(name, size)
        if job.device == "directml":
            options.enable_mem_pattern = False
            options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        if job.device != "cpu":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for key, value in job.options.items():
            if key.startswith(_SESSION_KEYS):
                text = str(int(value) if isinstance(value, bool) else value)
                options.add_session_config_entry(key, text)
        return options

    def _providers(self) -> list[tuple[str, dict[str, Any]]]:
        job, index = self.job, self.job.index or 0
        cuda = {"device_id": index}
        if job.precision != "auto":
            cuda["use_tf32"] = int(job.precision == "tf32")
        ours: dict[str, dict[str, Any]] = {
            "cuda": cuda,
            "tensorrt": {"device_id": index, "trt_fp16_enable": job.precision == "fp16"},
            "directml": {"device_id": index},
            "coreml": {"ModelFormat": "MLProgram"},  # the older format may compute in fp16
        }
        theirs = {
            key: value
            for key, value in job.options.items()
            if key != "optimization_level" and not key.startswith(_SESSION_KEYS)
        }
        first = (self._provider, {**ours.get(job.device, {}), **theirs})
        return [first, (_PROVIDERS["cuda"], cuda)] if job.device == "tensorrt" else [first]

    def prepare(self) -> None:
        job, outputs = self.job, self._session.get_outputs()
        self._output_names = [output.name for output in outputs]
        if job.device in ("directml", "webgpu") and (job.concurrency or 1) > 1:
            raise UnsupportedError(f"{self._provider} runs one request at a time in a session")
        if job.options.get("enable_cuda_graph") and (not job.inference_only or job.groups[1:]):
            raise UnsupportedError("CUDA graphs need `mode: inference_only` and one input shape")
        types = [value.type for value in [*self._session.get_inputs(), *outputs]]
        # run() speaks NumPy, which has no bfloat16.
        if job.inference_only or "tensor(bfloat16)" in types:
            if not all(kind.startswith("tensor(") and "string" not in kind for kind in types):
                raise UnsupportedError(
                    "ONNX Runtime cannot bind strings, sequences or maps", "use `mode: full`"
                )
            self._binding = self._session.io_binding()
            self._fence = _WebGpuFence() if job.device == "webgpu" else None
        self.combined = ("prepare",) if self._binding else ("prepare", "io")

    def client(self) -> Backend:
        client: Any = super().client()
        client._binding = self._binding and self._session.io_binding()
        return client  # type: ignore[no-any-return]

    def set_inputs(self, inputs: Inputs) -> None:
        self._feed = inputs
        if self._binding:
            self._bind(inputs)

    def _bind(self, inputs: Inputs) -> None:
        memory, index = _MEMORY.get(self.job.device, "cpu"), self.job.index or 0
        for name, array in inputs.items():
            if name in self._bfloat16:
                value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
                self._binding.bind_ortvalue_input(name, value)
            else:
                self._binding.bind_cpu_input(name, array)  # copies to the device now, not in run
        self._binding.clear_binding_outputs()  # their shapes may change with the inputs'
        for name in self._output_names:
            self._binding.bind_output(name, memory, index)
        self._binding.synchronize_inputs()
        if self._fence:
            self._fence.wait()

    def execute(self) -> None:
        if not self._binding:
            self._result = self._session.run(self._output_names, self._feed)
            return
        self._session.run_with_iobinding(self._binding)
        if self._fence:
            self._fence.wait()
        elif self._provider != _CPU:
            self._binding.synchronize_outputs()  # DirectML only submits the work

    def get_outputs(self) -> Any:
        if self._binding:
            values = self._binding.get_outputs()
            if any(value.data_type() == "tensor(bfloat16)" for value in values):
                return [_from_host_value(value) for value in values]
            return self._binding.copy_outputs_to_cpu()
        result, self._result = self._result, None
        return result

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        values = dict(zip(self._output_names, map(_maps_as_rows, outputs), strict=True))
        return [(name, np.asarray(value)) for name, value in leaves(values)]

    def actual(self) -> Actual:
        self._refuse_if_all_on_cpu()
        provider = self._session.get_providers()[0]
        kind = next(kind for kind, name in _PROVIDERS.items() if name == provider)
        settings = self._session.get_provider_options().get(provider, {})
        index = int(settings.get("device_id", self.job.index or 0))
        has_tf32 = kind in _NVIDIA and cuda_gpus()[index].has_tf32
        low_power = self.job.options.get("powerPreference") == "low-power"
        return Actual(
            device=kind if kind == "cpu" else f"{kind}:{index}",
            precision=self._precision(kind, settings, has_tf32),
            threads=self._session.get_session_options().intra_op_num_threads or None,
            device_name=None if kind == "cpu" else _gpu_names(kind, low_power).get(index),
            default_precision="tf32" if has_tf32 else None,
            cpu_operators=dict(self._placement(self._session).get(_CPU, {})),
        )

    def _precision(self, kind: str, settings: dict[str, str], has_tf32: bool) -> str | None:
        """ONNX Runtime computes in the file's types, except where a provider does otherwise."""
        stored: str = self.job.model.get("precision", "fp32")
        if kind == "coreml":
            return None
        if settings.get("trt_fp16_enable") in ("1", "True"):
            return "fp16"
        if stored == "fp32" and has_tf32:
            allowed = self.job.precision != "fp32"  # TensorRT obeys NVIDIA_TF32_OVERRIDE alone
            return "tf32" if settings.get("use_tf32", str(int(allowed))) == "1" else "fp32"
        if kind == "cpu" and stored in ("fp16", "bf16"):
            return None if platform.machine().lower() in ("arm64", "aarch64") else "fp32"
        return stored

    def _placement(self, session: Any) -> dict[str, Counter[str]]:
        """Operator types by provider. Empty on the CPU, and before release 1.24."""
        placement: dict[str, Counter[str]] = {}
        if self._provider != _CPU and hasattr(session, "get_provider_graph_assignment_info"):
            for part in session.get_provider_graph_assignment_info():
                types = (node.op_type for node in part.get_nodes())
                placement.setdefault(part.ep_name, Counter()).update(types)
        return placement

    def explain(self, error: Exception) -> RefusalError | None:
        if re.search(
            r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered"
            r"|Unsupported model IR version|Current official support for domain"
            r"|Type Error: Type 'tensor\(b?float16\)'",
            str(error),
        ):
            return UnsupportedError(one_line(error))
        return None


class _WebGpuFence:
    """On WebGPU `synchronize_outputs` does nothing. A read from the device waits for its queue."""

    def __init__(self) -> None:
        self._session = ort.InferenceSession(str(PROBE_MODEL), providers=[_PROVIDERS["webgpu"]])
        self._binding = self._session.io_binding()
        self._binding.bind_cpu_input("x", np.ones(PROBE_SHAPE, np.float32))
        self._binding.bind_output(self._session.get_outputs()[0].name, "webgpu")
        self._session.run_with_iobinding(self._binding)

    def wait(self) -> None:
        self._binding.copy_outputs_to_cpu()


def _gpu_names(kind: str, low_power: bool = False) -> dict[int, str | None]:
    if kind in _NVIDIA:
        return {index: gpu.name for index, gpu in enumerate(cuda_gpus())}
    if kind == "webgpu":
        return webgpu_adapters(low_power)
    return dict(directx_adapters()) if kind == "directml" else {0: None}


def _from_host_value(value: Any) -> Any:
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    if value.device_name() != "cpu":
        raise UnsupportedError("ONNX Runtime cannot return bfloat16 outputs from this device")
    raw = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return widen_bfloat16(np.frombuffer(raw, np.uint16)).reshape(value.shape())


def _maps_as_rows(output: Any) -> Any:
    """A classifier's list of {label: score} becomes one tensor of scores."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([[scores[label] for label in sorted(scores)] for scores in output])
    return output


BACKEND = OnnxRuntime
