"""ONNX Runtime on the CPU, CUDA, TensorRT, DirectML, CoreML and WebGPU."""

import ctypes
import os
import platform
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from harness.formats.onnx.spec import PROBE_MODEL, PROBE_SHAPE
from harness.protocol.backend import Backend, Device, ReadBack, encoder_of
from harness.protocol.containers import leaves
from harness.protocol.engine import Decoder
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError, one_line
from harness.protocol.job import Job, Model
from harness.protocol.runtime import CellSpec
from harness.protocol.tensors import Array, Inputs
from harness.runtimes.ort.config import NVIDIA, PROVIDERS, resolve
from harness.runtimes.ort.decoder import OrtDecoder
from harness.runtimes.ort.gpus import directx_adapters, webgpu_adapters
from harness.runtimes.ort.nvidia_libraries import load_nvidia_libraries
from harness.worker.cuda import cuda_gpus
from harness.worker.sketches import maps_as_rows
from harness.worker.tensors import widen_bfloat16

ort.disable_telemetry_events()  # Windows builds ignore ORT_DISABLE_TELEMETRY

_CPU = PROVIDERS["cpu"]
_KINDS = {provider: kind for kind, provider in PROVIDERS.items()}
_REMEDIES = {
    "cuda": "install an NVIDIA driver and onnxruntime-gpu[cuda,cudnn]",
    "tensorrt": "install an NVIDIA driver, onnxruntime-gpu[cuda,cudnn] and TensorRT 10",
    "directml": "use Windows with a DirectX 12 GPU and onnxruntime-directml",
    "coreml": "use macOS with the onnxruntime wheel",
    "webgpu": "give the target `packages: [onnxruntime-webgpu]`, on a machine with a GPU driver",
}
_TRUE = ("1", "True")
_BFLOAT16 = 16  # in ONNX's numbering of element types


class OnnxRuntime(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._provider = job.settings["providers"][0]["name"]
        self._kind = _KINDS[self._provider]
        if job.settings["preload_dlls"]:
            load_nvidia_libraries(tensorrt=self._kind == "tensorrt")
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
        if PROVIDERS[kind] not in ort.get_available_providers():
            raise UnavailableError(
                f"this ONNX Runtime wheel has no {PROVIDERS[kind]}", _REMEDIES[kind]
            )
        if kind == "cpu":
            return [Device()]
        devices = [Device(index, name) for index, name in _gpu_names(kind).items()]
        if not devices:
            raise UnavailableError(f"no GPU for {PROVIDERS[kind]} was found", _REMEDIES[kind])
        return devices

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        settings = resolve(CellSpec(kind, device.index, precision="auto"))
        backend = cls(Job(Path(), settings=settings, model=Model(str(PROBE_MODEL))))
        try:
            backend.load()
            backend._session.run(None, {"x": np.ones(PROBE_SHAPE, np.float32)})
        except Exception as error:
            from harness.runtimes.ort.nvidia_faults import fault_in, installation

            if kind in NVIDIA and (fault := fault_in(installation(), kind == "tensorrt")):
                raise fault from error
            raise

    def load(self) -> None:
        self._session = self._open(self.job.model.path)
        if self._kind != "webgpu":  # there it takes a second session, so it waits for `read_back`
            self._refuse_if_all_on_cpu()

    def _open(self, path: str) -> Any:
        providers = [(entry["name"], entry["options"]) for entry in self.job.settings["providers"]]
        session = ort.InferenceSession(
            path, self.session_options(), providers, enable_fallback=False
        )
        session.disable_fallback()  # releases before 1.22 ignore the keyword
        # A provider that cannot start only logs a warning, and leaves a working CPU session.
        if self._provider not in session.get_providers():
            reason = f"{self._provider} did not start, and ONNX Runtime fell back to the CPU"
            raise UnavailableError(reason, _REMEDIES[self._kind])
        return session

    def _refuse_if_all_on_cpu(self) -> None:
        placement = self._placement(self._session)
        if not placement or self._provider in placement:
            return
        if self._kind == "webgpu":  # the record omits its operators: see if any are missing
            try:
                on_cpu = ort.InferenceSession(self.job.model.path, self.session_options(), [_CPU])
            except ort.capi.onnxruntime_pybind11_state.NotImplemented:
                return
            if self._placement(on_cpu) != placement:
                return
        raise UnsupportedError(f"{self._provider} takes none of this model's operators")

    def session_options(self) -> Any:
        settings, options = self.job.settings, ort.SessionOptions()
        level = settings["graph_optimization_level"]
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        options.intra_op_num_threads = settings["intra_op_num_threads"]
        options.enable_mem_pattern = settings["enable_mem_pattern"]
        for key, value in settings["session_config"].items():
            options.add_session_config_entry(key, value)
        for name, size in self.job.model.dims.items():
            options.add_free_dimension_override_by_name(name, size)
        return options

    def prepare(self) -> None:
        job, outputs = self.job, self._session.get_outputs()
        self._output_names = [output.name for output in outputs]
        types = [value.type for value in [*self._session.get_inputs(), *outputs]]
        # run() uses NumPy arrays, which have no bfloat16.
        if job.inference_only or "tensor(bfloat16)" in types:
            if not all(kind.startswith("tensor(") and "string" not in kind for kind in types):
                raise UnsupportedError(
                    "ONNX Runtime cannot bind strings, sequences or maps", "use `mode: full`"
                )
            self._binding = self._session.io_binding()
            self._fence = _WebGpuFence() if self._kind == "webgpu" else None
        self.combined = ("prepare",) if self._binding else ("prepare", "io")

    def prepare_decoder(self, batch: int) -> Decoder:
        file, self.combined = encoder_of(Path(self.job.model.path)), ("prepare",)
        encoder = self._open(str(file)) if file.exists() else None
        return OrtDecoder(self._session, encoder, self.job.settings["binding"])

    def client(self) -> Backend:
        client: Any = super().client()
        client._binding = self._binding and self._session.io_binding()
        return client  # type: ignore[no-any-return]

    def set_inputs(self, inputs: Inputs) -> None:
        if self._binding:
            self._bind(inputs)
        self._feed = inputs

    def _bind(self, inputs: Inputs) -> None:
        if self.job.settings["captures_graph"] and self._feed and inputs is not self._feed:
            raise UnsupportedError("a captured graph reads only the inputs that it first had")
        for name, array in inputs.items():
            if name in self._bfloat16:
                value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _BFLOAT16)
                self._binding.bind_ortvalue_input(name, value)
            else:
                self._binding.bind_cpu_input(name, array)  # copies to the device now, not in run
        self._binding.clear_binding_outputs()  # their shapes may change with the inputs'
        for name in self._output_names:
            self._binding.bind_output(name, **self.job.settings["binding"])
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
        if all(type(output) is np.ndarray for output in outputs):  # scoring calls this each batch
            return list(zip(self._output_names, outputs, strict=True))
        values = dict(zip(self._output_names, map(maps_as_rows, outputs), strict=True))
        return [(name, np.asarray(value)) for name, value in leaves(values)]

    def read_back(self) -> ReadBack:
        """Report the settings in effect. Threads are unknown: session options only echo them."""
        self._refuse_if_all_on_cpu()
        provider = self._session.get_providers()[0]
        kind, given = _KINDS[provider], self.job.settings["providers"][0]["options"]
        reported = self._session.get_provider_options().get(provider, {})
        # DirectML reports no options, but starts only on the requested adapter.
        index = int(reported.get("device_id", given.get("device_id", 0)))
        has_tf32 = kind in NVIDIA and cuda_gpus()[index].has_tf32
        low_power = given.get("powerPreference") == "low-power"
        return ReadBack(
            device=kind if kind == "cpu" else f"{kind}:{index}",
            precision=self._precision(kind, reported, has_tf32),
            device_name=None if kind == "cpu" else _gpu_names(kind, low_power).get(index),
            default_precision="tf32" if has_tf32 else None,
            cpu_operators=dict(self._placement(self._session).get(_CPU, {})),
        )

    def _precision(self, kind: str, reported: dict[str, str], has_tf32: bool) -> str | None:
        """Return the compute precision, which is the file's unless the provider changes it."""
        stored = self.job.model.precision
        if kind == "coreml":
            return None
        if stored == "int8" and kind in NVIDIA and reported.get("trt_int8_enable") not in _TRUE:
            on_gpu = self._placement(self._session).get(PROVIDERS["cuda"], ())
            # Other operators are dequantised first, and run in floats.
            stored = stored if "MatMulNBits" in on_gpu else "fp32"
        if reported.get("trt_fp16_enable") in _TRUE:
            return "fp16"
        if stored == "fp32" and has_tf32:
            off = reported.get("use_tf32") == "0" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
            return "fp32" if off else "tf32"
        if kind == "cpu" and stored in ("fp16", "bf16"):
            return None if platform.machine().lower() in ("arm64", "aarch64") else "fp32"
        return stored

    def _placement(self, session: Any) -> dict[str, Counter[str]]:
        """Count operator types by provider. It is empty on the CPU and before release 1.24."""
        placement: dict[str, Counter[str]] = {}
        if self._provider != _CPU and hasattr(session, "get_provider_graph_assignment_info"):
            for part in session.get_provider_graph_assignment_info():
                types = (node.op_type for node in part.get_nodes())
                placement.setdefault(part.ep_name, Counter()).update(types)
        return placement

    def explain(self, error: Exception) -> CellError | None:
        if re.search(
            r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered"
            r"|Unsupported model IR version|Current official support for domain"
            r"|Type Error: Type 'tensor\(b?float16\)'",
            str(error),
        ):
            return UnsupportedError(one_line(error))
        return None


class _WebGpuFence:
    """Waits for WebGPU's queue with a device read, as `synchronize_outputs` does not."""

    def __init__(self) -> None:
        self._session = ort.InferenceSession(str(PROBE_MODEL), providers=[PROVIDERS["webgpu"]])
        self._binding = self._session.io_binding()
        self._binding.bind_cpu_input("x", np.ones(PROBE_SHAPE, np.float32))
        self._binding.bind_output(self._session.get_outputs()[0].name, "webgpu")
        self._session.run_with_iobinding(self._binding)

    def wait(self) -> None:
        self._binding.copy_outputs_to_cpu()


def _gpu_names(kind: str, low_power: bool = False) -> dict[int, str | None]:
    if kind in NVIDIA:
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
