"""OpenVINO on the CPU, GPU and NPU."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from harness.formats.ir.ports import input_names
from harness.formats.onnx.spec import PROBE_MODEL, PROBE_SHAPE
from harness.protocol import quantization
from harness.protocol.backend import (
    Backend,
    Device,
    ReadBack,
    encoder_of,
    software_adapter,
)
from harness.protocol.engine import Decoder
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError
from harness.protocol.job import Job
from harness.protocol.runtime import PRECISIONS
from harness.protocol.tensors import Array, Inputs
from harness.runtimes.openvino.config import device_name
from harness.worker.tensors import widen_bfloat16

_TYPE_NAMES = {
    "f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8", "i4": "int4",
    "u4": "int4",
}  # fmt: skip
_HEAVY_LAYERS = ("Convolution", "FullyConnected", "MatMul", "Gemm", "Deconvolution")
# These belong to the core, so no device lists them.
_CORE_PROPERTIES = ("CACHE_DIR", "ALLOW_AUTO_BATCHING", "AUTO_BATCH_TIMEOUT")
_SOFTWARE = re.compile("llvmpipe|softpipe|swiftshader|basic render", re.IGNORECASE)
_HINT, _CACHE = "INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"


class OpenVino(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._core = ov.Core()
        self._device = job.settings["device"]
        self._kind = self._device.partition(".")[0].lower()

    @staticmethod
    def version() -> str:
        return str(ov.get_version()).split("-")[0]

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        core = ov.Core()
        devices = [
            Device(
                index=None if kind == "cpu" else int(name.partition(".")[2] or 0),
                name=None if kind == "cpu" else _full_name(core, name),
                precisions=_native_precisions(core.get_property(name, "OPTIMIZATION_CAPABILITIES")),
                options=[
                    *_writable_properties(core.get_property(name, "SUPPORTED_PROPERTIES")),
                    *_CORE_PROPERTIES,
                    *quantization.KEYS,
                ],
            )
            for name in core.available_devices
            if name.partition(".")[0] == kind.upper()
        ]
        if not devices:
            remedy = f"use an Intel {kind.upper()} and install its compute driver"
            raise UnavailableError(f"OpenVINO finds no {kind.upper()} device", remedy)
        return devices

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        compiled = ov.Core().compile_model(PROBE_MODEL, device_name(kind, device.index))
        compiled(np.ones(PROBE_SHAPE, np.float32))

    def load(self) -> None:
        self._model = self._core.read_model(self.job.model.path)

    def prepare(self) -> None:
        shapes = self.job.model.shapes
        self._names = input_names(self._model, shapes)
        self._model.reshape(dict(enumerate(ov.PartialShape(shapes[name]) for name in self._names)))
        for side, ports in (("input", self._model.inputs), ("output", self._model.outputs)):
            for number, port in enumerate(ports):
                if not port.get_names():  # a remote tensor can be set only by name
                    port.get_tensor().set_names({f"{side}_{number}"})
        self._compiled = self._core.compile_model(self._model, self._device, self.properties())
        del self._model
        self._types = [port.get_element_type() for port in self._compiled.inputs]
        self._start_request()

    def prepare_decoder(self, batch: int) -> Decoder:
        from harness.runtimes.openvino.decoder import OpenVinoDecoder

        file = encoder_of(Path(self.job.model.path))
        encoder = self._core.read_model(file) if file.exists() else None
        decoder = OpenVinoDecoder(
            self._core, self._model, encoder, batch, self._device, self.properties()
        )
        self._compiled = decoder.compiled
        del self._model
        return decoder

    def properties(self) -> dict[str, str]:
        """Return the properties to compile the model with."""
        return dict(self.job.settings["properties"])

    def _start_request(self) -> None:
        self._request = self._compiled.create_infer_request()
        self._states = self._request.query_state()
        self._wrapped: dict[int, tuple[Array, Any]] = {}  # the reference stops its id being reused
        self._remote = self.job.settings["remote_tensors"]
        if self._remote:
            for port in self._compiled.outputs:
                if port.get_partial_shape().is_static:
                    tensor = self._device_tensor(port.get_element_type(), port.get_shape())
                    self._request.set_tensor(port.get_any_name(), tensor)

    def _device_tensor(self, element_type: Any, shape: Any) -> Any:
        context = self._core.get_default_context(self._device)
        return context.create_tensor(element_type, shape, {})

    def client(self) -> Backend:
        client: Any = super().client()
        client._start_request()
        return client  # type: ignore[no-any-return]

    def set_inputs(self, inputs: Inputs) -> None:
        for number, name in enumerate(self._names):
            array = inputs[name]
            # Wrapping shares the array's memory, so a deployment does it once per buffer.
            _, tensor = self._wrapped.get(id(array)) or self._wrap(array, number)
            if self._remote:
                host, tensor = tensor, self._device_tensor(tensor.element_type, tensor.shape)
                tensor.copy_from(host)
                self._request.set_tensor(self._compiled.input(number).get_any_name(), tensor)
            else:
                self._request.set_input_tensor(number, tensor)

    def _wrap(self, array: Array, number: int) -> tuple[Array, Any]:
        if len(self._wrapped) > len(self._names) * len(self.job.groups):  # drop one-off batches
            self._wrapped.clear()
        return self._wrapped.setdefault(id(array), (array, _tensor(array, self._types[number])))

    def reset_state(self) -> None:
        for state in self._states:
            state.reset()

    def execute(self) -> None:
        if self._remote:  # the wrapper around infer() would try to read the outputs
            self._request.start_async()
            self._request.wait()
        else:
            self._result = self._request.infer(share_outputs=True)

    def get_outputs(self) -> Any:
        if self._remote:
            return [self._copy_to_host(port) for port in self._compiled.outputs]
        return self._result

    def _copy_to_host(self, port: Any) -> Any:
        tensor = self._request.get_tensor(port)
        host = ov.Tensor(port.get_element_type(), tensor.get_shape())
        tensor.copy_to(host)
        return host.data

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        named = []
        for number, port in enumerate(self._compiled.outputs):
            array = outputs[number]
            if port.get_element_type() == ov.Type.bf16:
                array = widen_bfloat16(array)
            named.append((min(port.get_names(), default=f"output_{number}"), array))
        return named

    def read_back(self) -> ReadBack:
        devices = self._compiled.get_property("EXECUTION_DEVICES")
        name = devices if isinstance(devices, str) else devices[0]
        kind, _, index = name.lower().partition(".")
        on_cpu = kind == "cpu"
        return ReadBack(
            device=kind if on_cpu else f"{kind}:{index or 0}",
            precision=self._precision(kind),
            threads=self._compiled.get_property("INFERENCE_NUM_THREADS") if on_cpu else None,
            device_name=None if on_cpu else _full_name(self._core, name),
            default_precision=_precision_name(self._core.get_property(name, _HINT)),
            cache_precision=self._precision_property(_CACHE) if self.job.model.generation else None,
        )

    def _precision(self, kind: str) -> str | None:
        # The hint applies only to the layers that stay in floating point.
        if (stored := self.job.model.precision) in ("int8", "int4"):
            if kind == "npu":
                return None  # it does not show the graph that it runs
            layers = self._compiled.get_runtime_model().get_ops()
            precisions = {name for layer in layers for name in _layer_precisions(layer)}
            if integers := [name for name in (stored, "int8") if name in precisions]:
                return integers[0]
        return self._precision_property(_HINT)

    def _precision_property(self, key: str) -> str | None:
        """Return the precision in a compiled model's property, or None if it has no such key."""
        supported = key in self._compiled.get_property("SUPPORTED_PROPERTIES")
        return _precision_name(self._compiled.get_property(key)) if supported else None

    def device_memory(self) -> int | None:
        if self._kind != "gpu":
            return None
        return int(sum(self._core.get_property(self._device, "GPU_MEMORY_STATISTICS").values()))

    def explain(self, error: Exception) -> CellError | None:
        text = str(error)
        if missing := re.search(r"(?:rule found for|the following ONNX) operations?: (.*)", text):
            return UnsupportedError(f"OpenVINO has no operator {missing[1].strip()}")
        if refused := re.search(
            r".*(?:Unsupported (?:operation|data type|element type)|doesn't support"
            r"|Conversion is failed for).*",
            text,
        ):
            return UnsupportedError(f"OpenVINO: {refused[0].strip(' -')}")
        return None


def _layer_precisions(layer: Any) -> list[str | None]:
    """List a convolution's or matrix product's compute and weight precisions."""
    facts = layer.get_rt_info()
    if facts["layerType"].astype(str) not in _HEAVY_LAYERS:
        return []
    weights = [port.get_element_type().get_type_name() for port in layer.inputs()[1:2]]
    types = [facts["runtimePrecision"].astype(str).lower(), *weights]
    return list(map(_TYPE_NAMES.get, types))


def _full_name(core: Any, device: str) -> str:
    name = str(core.get_property(device, "FULL_DEVICE_NAME"))
    return software_adapter(name) if _SOFTWARE.search(name) else name


def _native_precisions(capabilities: list[str]) -> list[str]:
    return [name for name in PRECISIONS if name.upper() in capabilities]


def _writable_properties(properties: dict[str, str]) -> list[str]:
    return [name for name, access in properties.items() if "W" in access]


def _precision_name(element_type: Any) -> str | None:
    return _TYPE_NAMES.get(element_type.get_type_name())


def _tensor(array: Array, element_type: Any) -> Any:
    if array.dtype == object:
        return ov.Tensor(array.astype(str))
    if element_type == ov.Type.bf16:
        return ov.Tensor(array, ov.Shape(array.shape), element_type)
    if array.dtype != element_type.to_dtype():  # an IR may hold int64 inputs as int32
        return ov.Tensor(array.astype(element_type.to_dtype()))
    return ov.Tensor(array, shared_memory=bool(array.ndim and array.size))
