"""PyTorch on the CPU, CUDA, XPU and MPS."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.formats.onnx.spec import PROBE_SHAPE
from harness.formats.torch import modules
from harness.formats.torch.decoder import TorchDecoder
from harness.formats.torch.placement import place
from harness.formats.torch.state import State
from harness.protocol.backend import Backend, Device, ReadBack
from harness.protocol.containers import leaves
from harness.protocol.engine import Decoder
from harness.protocol.failures import CellError, UnavailableError, UnsupportedError, one_line
from harness.protocol.job import Job, Recipe
from harness.protocol.tensors import Array, Inputs
from harness.runtimes.torch import config
from harness.worker.cuda import driver_cuda, newer_driver

_PRECISIONS = {torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}
_IN_CUDNN = re.compile(r"conv(\dd|olution|_transpose)|lstm|gru|rnn")
_REMEDIES = {
    "cuda": "install an NVIDIA driver and a CUDA build of PyTorch",
    "xpu": "install an Intel GPU driver and an XPU build of PyTorch",
    "mps": "use a Mac with Apple silicon",
}


class Torch(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        if settings["num_threads"]:
            torch.set_num_threads(settings["num_threads"])
        self._device = torch.device(settings["device"])
        self._on_cpu = self._device.type == "cpu"
        self._synchronize = _synchronizer(self._device)
        self._half = settings["dtype"] and getattr(torch, settings["dtype"])
        self._channels_last = settings["channels_last"]
        self._needs_conversion = bool(not self._on_cpu or self._half or self._channels_last)
        self._arguments: list[Any] = []
        self._result: Any = None
        self._recipe = job.model.recipe or Recipe("package")
        if job.model.recipe:
            self._build = modules.builder(self._recipe, self._device)

    @staticmethod
    def version() -> str:
        return str(torch.__version__)

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        if kind == "cpu":
            return [Device(precisions=_native_precisions(torch.device("cpu")))]
        api = getattr(torch, kind, None)
        if api is None or not api.is_available():
            fault = kind == "cuda" and cuda_fault(torch.version.cuda, driver_cuda())
            reason = f"PyTorch finds no {kind.upper()} device"
            raise fault or UnavailableError(reason, _REMEDIES[kind])
        if kind == "mps":
            return [Device(0, _device_name(torch.device("mps")), ["fp32", "fp16"])]
        return [
            Device(index, api.get_device_name(index), _native_precisions(torch.device(kind, index)))
            for index in range(api.device_count())
        ]

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        ones = torch.ones(PROBE_SHAPE, device=config.device_name(kind, device.index))
        torch.nn.functional.conv2d(ones @ ones, ones).cpu()

    def load(self) -> None:
        self._module = self._build()

    def prepare(self) -> None:
        settings, module = self.job.settings, self._module
        self._set_up_device()
        if settings["quantized_engine"]:
            torch.backends.quantized.engine = settings["quantized_engine"]
        if settings["quantize_dynamic"]:
            module = self._module = self._quantise(module)
        place(module, self._device, self._half)
        if self._channels_last:
            module.to(memory_format=torch.channels_last)
        self._state = State(module, self._recipe.state)
        if settings["compile_mode"]:
            module = torch.compile(module, mode=settings["compile_mode"])
            self.combined = ("compile",)
        self._call = modules.caller(module, self._recipe)
        self._synchronize()

    def _set_up_device(self) -> None:
        settings = self.job.settings
        if self._device.index is not None:
            getattr(torch, self._device.type).set_device(self._device)
        if settings["cudnn_benchmark"] is not None:
            torch.backends.cudnn.benchmark = settings["cudnn_benchmark"]
        if settings["allow_tf32"] is not None:
            _allow_tf32(settings["allow_tf32"])

    def prepare_decoder(self, batch: int) -> Decoder:
        self.prepare()
        return TorchDecoder(self._module, self._device, self._half)

    def _quantise(self, module: Any) -> Any:
        if not any(type(layer) is torch.nn.Linear for layer in module.modules()):
            raise UnsupportedError("PyTorch's int8 covers Linear layers, and this model has none")
        quantization = torch.ao.quantization
        layers = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        return quantization.quantize_dynamic(module, layers, inplace=True)

    def thread_context(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.inference_mode()
        return context

    def reset_state(self) -> None:
        if self._recipe.state:
            self._state.restore()
            self._synchronize()

    def set_inputs(self, inputs: Inputs) -> None:
        self._arguments = list(map(torch.from_numpy, inputs.values()))
        if self._needs_conversion:
            self._arguments = list(map(self._convert_input, self._arguments))
            self._synchronize()

    def _convert_input(self, tensor: Any) -> Any:
        tensor = tensor.to(self._device, dtype=self._half if tensor.is_floating_point() else None)
        if self._channels_last and tensor.dim() == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    def execute(self) -> None:
        self._result = self._call(*self._arguments)
        self._synchronize()

    def get_outputs(self) -> Any:
        result, self._result = self._result, None
        if self._on_cpu:
            return result
        return {name: tensor.cpu() for name, tensor in leaves(result) if torch.is_tensor(tensor)}

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        return modules.arrays(outputs)

    def read_back(self) -> ReadBack:
        weights = [*self._module.parameters(), *self._module.buffers(), *self._arguments]
        floats = [tensor for tensor in weights if tensor.is_floating_point()]
        # The precision is the one that most weights are in, since a few layers may stay in fp32.
        counts = Counter[Any]()
        for tensor in floats or weights:
            counts[tensor.dtype] += tensor.numel()
        largest = max(floats or weights, key=lambda t: (counts[t.dtype], t.numel()))
        device = largest.device
        precision: str | None = _PRECISIONS.get(largest.dtype, "fp32")
        if any("quantized" in type(layer).__module__ for layer in self._module.modules()):
            precision = "int8"
        elif precision == "fp32" and device.type == "cuda":
            precision = {True: "tf32", False: "fp32", None: None}[self._uses_tf32()]
        elif precision in ("fp16", "bf16") and not _computes_natively(precision, device):
            precision = "fp32"
        return ReadBack(
            device=str(device) if device.type != "mps" else "mps:0",
            precision=precision,
            threads=torch.get_num_threads(),
            device_name=_device_name(device),
            default_precision="tf32" if device.type == "cuda" and _is_ampere(device) else None,
        )

    def _uses_tf32(self) -> bool | None:
        """Return whether TF32 is used. By default only cuDNN's convolutions and RNNs use it."""
        if not _is_ampere(self._device):
            return False
        if torch.backends.cuda.matmul.allow_tf32 or not torch.backends.cudnn.allow_tf32:
            return bool(torch.backends.cuda.matmul.allow_tf32)
        if self.job.model.generation or not self.job.model.recipe:
            return None  # its operators cannot be watched in one call
        self.reset_state()
        with OperatorNames() as operators:
            modules.caller(self._module, self._recipe)(*self._arguments)
        return any(map(_IN_CUDNN.search, operators.names))

    def device_memory(self) -> int | None:
        if self._on_cpu:
            return None
        if self._device.type == "mps":
            return int(torch.mps.driver_allocated_memory())
        return int(getattr(torch, self._device.type).max_memory_reserved(self._device))

    def explain(self, error: Exception) -> CellError | None:
        text = str(error)
        if "InvalidCxxCompiler" in text:
            return UnavailableError("torch.compile finds no C++ compiler", "install g++ or MSVC")
        if isinstance(error, NotImplementedError) or "not implemented for" in text:
            return UnsupportedError(one_line(error))
        if "MPS" in text and "float64" in text:
            return UnsupportedError("MPS has no float64")
        return None


class Packaged(Torch):
    """Runs a package that AOTInductor compiled."""

    combined = ("prepare",)

    def load(self) -> None:
        self._set_up_device()
        # `aoti_load_package` would import the whole compiler, which takes seconds.
        index, runners = self._device.index, self.job.settings["runners"]
        self._package = torch._C._aoti.AOTIModelPackageLoader(
            self.job.model.path, "model", False, runners, -1 if index is None else index
        )

    def prepare(self) -> None:
        self._module = torch.nn.Module()  # the weights are inside the package, and stay unseen
        self._call = lambda *tensors: self._package.boxed_run(list(tensors))

    def read_back(self) -> ReadBack:
        """Infer the device and the precision from the package's outputs."""
        self._module.register_buffer("output", max(self._call(*self._arguments), key=torch.numel))
        return super().read_back()


class OperatorNames(TorchDispatchMode):  # type: ignore[misc]
    """Records the operators that are called within this context."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(str(call))
        return call(*args, **(kwargs or {}))


def cuda_fault(built_for: str | None, driver: int | None) -> UnavailableError | None:
    """Explain why PyTorch sees no GPU, given the newest CUDA that the driver supports."""
    reinstall = "uv pip install --reinstall --torch-backend auto torch torchvision"
    if driver is None:
        return None
    if built_for is None:
        return UnavailableError("this is a CPU build of PyTorch", reinstall)
    if (needs := int(built_for.partition(".")[0])) > driver:
        reason = f"this PyTorch needs CUDA {needs}, and the driver stops at CUDA {driver}"
        return UnavailableError(reason, f"{newer_driver(needs)}, or {reinstall}")
    return None


def _device_name(device: Any) -> str | None:
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return str(getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")())
    return str(getattr(torch, device.type).get_device_name(device))


def _synchronizer(device: Any) -> Callable[[], object]:
    if device.type == "cpu":
        return tuple  # the cheapest call that does nothing
    synchronize: Callable[..., object] = getattr(torch, device.type).synchronize
    return synchronize if device.type == "mps" else partial(synchronize, device)


def _allow_tf32(allowed: bool) -> None:
    # The older flags exist in every release, and torch.compile fails once the newer ones are set.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def _is_ampere(device: Any) -> bool:
    return bool(torch.cuda.get_device_capability(device) >= (8, 0))


def _native_precisions(device: Any) -> list[str]:
    tf32 = ["tf32"] if device.type == "cuda" and _is_ampere(device) else []
    return ["fp32", *tf32, *(half for half in ("fp16", "bf16") if _computes_natively(half, device))]


def _computes_natively(precision: str, device: Any) -> bool:
    if device.type == "cuda":
        return precision == "fp16" or _is_ampere(device)
    if device.type != "cpu":
        return True
    if hasattr(torch.cpu, "get_capabilities"):
        return any(has for name, has in torch.cpu.get_capabilities().items() if precision in name)
    if sys.platform == "darwin":
        return precision == "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")())
