"""A target: one way to run a model."""

import hashlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from harness.errors import suggest
from harness.matrix.field_types import (
    Count,
    ExistingPath,
    Listed,
    Text,
    canonical,
    choice,
    existing,
    folder_of,
)
from harness.matrix.options import Option, checked_options


@dataclass(frozen=True)
class Runtime:
    title: str
    devices: tuple[str, ...]
    formats: tuple[str, ...]  # the model formats that it loads
    hosts: tuple[str, ...] = ("python",)


RUNTIMES = {
    "torch": Runtime("PyTorch", ("cpu", "cuda", "mps", "xpu"), ("torch",)),
    "ort": Runtime(
        "ONNX Runtime",
        ("cpu", "cuda", "directml", "tensorrt", "coreml", "webgpu"),
        ("onnx",),
        ("python", "cpp", "csharp"),
    ),
    "openvino": Runtime("OpenVINO", ("cpu", "gpu", "npu"), ("onnx", "openvino"), ("python", "cpp")),
    "onert": Runtime(
        "onert", ("cpu", "ruy", "xnnpack", "acl_neon", "acl_cl", "gpu_cl", "trix"), ("circle",)
    ),
}
DEFAULT_TARGETS = (
    "torch-cpu", "torch-cuda", "torch-mps", "ort-cpu", "ort-cuda", "ort-directml",
    "openvino-cpu", "openvino-gpu",
)  # fmt: skip
AXES = ("runtime", "device", "host", "precision", "threads", "concurrency", "python", "release")
_CPU_DEVICES = ("cpu", "ruy", "xnnpack", "acl_neon")
_RUNTIME_ALIASES = {
    "pytorch": "torch", "pt": "torch", "onnxruntime": "ort", "onnx": "ort", "onnx runtime": "ort",
    "onnx-runtime": "ort", "ov": "openvino",
}  # fmt: skip
_DEVICE_ALIASES = {"dml": "directml", "trt": "tensorrt"}
_HOST_ALIASES = {"py": "python", "c++": "cpp", "c#": "csharp", "cs": "csharp", "dotnet": "csharp"}
_PRECISION_ALIASES = {
    "f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "half": "fp16",
    "bfloat16": "bf16", "i8": "int8",
}  # fmt: skip

Host = Literal["python", "cpp", "csharp"]
Precision = Literal["fp32", "auto", "tf32", "fp16", "bf16", "int8"]


def runtime_name(value: Any) -> str:
    return canonical(value, tuple(RUNTIMES), _RUNTIME_ALIASES, "runtime")


def device_name(value: Any) -> str:
    """`DML:1` and `GPU.1` become `directml:1` and `gpu:1`."""
    found = re.fullmatch(r"(\w+?)(?:[:.](\d{1,3}))?", str(value).strip().lower())
    if not found:
        raise ValueError(f"'{value}' is not a device; write it like cuda or cuda:1")
    kind = _DEVICE_ALIASES.get(found[1], found[1])
    return f"{kind}:{int(found[2])}" if found[2] else kind


def parse_shorthand(text: str) -> dict[str, str]:
    """`ort-cuda:1` as its runtime and device."""
    found = re.fullmatch(r"(onnx-runtime|[^-_/ ]+)[-_/ ](.+)", text.strip().lower())
    if found:
        runtime = _RUNTIME_ALIASES.get(found[1], found[1])
        device = device_name(found[2]) if re.fullmatch(r"[\w:.]+", found[2]) else ""
        if runtime in RUNTIMES and device.partition(":")[0] in RUNTIMES[runtime].devices:
            return {"runtime": runtime, "device": device}
    known = [f"{name}-{device}" for name, each in RUNTIMES.items() for device in each.devices]
    raise ValueError(f"unknown target '{text}'; {suggest(text, known)}")


def is_archive(requirement: str) -> bool:
    """A wheel or sdist on this machine."""
    return requirement.endswith((".whl", ".tar.gz")) and "://" not in requirement


class Target(BaseModel):
    """One point of a `targets` entry, whose lists are axes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    runtime: Annotated[str, BeforeValidator(runtime_name)]
    device: Annotated[str, BeforeValidator(device_name)] = "cpu"
    host: Annotated[Host, choice(Host, "host", _HOST_ALIASES)] = "python"
    # Left out, it is fp32, or auto on a device that has no fp32.
    precision: Annotated[Precision, choice(Precision, "precision", _PRECISION_ALIASES)] | None = (
        None
    )
    threads: Annotated[Count, Field(le=4096)] | None = None
    concurrency: Annotated[Count, Field(le=1024)] | None = None
    options: dict[str, Option] = {}
    packages: Listed[Text] | None = None
    index: Text | None = None  # the package index that `packages` come from
    python: Path | None = None
    release: ExistingPath | None = None  # an unpacked release, for a native host
    name: Text | None = None

    @field_validator("device")
    @classmethod
    def _device_of_runtime(cls, device: str, info: ValidationInfo) -> str:
        kind, _, number = device.partition(":")
        runtime = RUNTIMES.get(info.data.get("runtime", ""))
        if runtime and kind not in runtime.devices:
            hint = suggest(kind, runtime.devices)
            raise ValueError(f"{runtime.title} has no device '{kind}'; {hint}")
        if number and kind in _CPU_DEVICES:
            raise ValueError(f"{kind} takes no index")
        return device

    @field_validator("host")
    @classmethod
    def _host_of_runtime(cls, host: str, info: ValidationInfo) -> str:
        runtime = RUNTIMES.get(info.data.get("runtime", ""))
        if runtime and host not in runtime.hosts:
            raise ValueError(f"{runtime.title} has no {host} host; {suggest('', runtime.hosts)}")
        return host

    @field_validator("options")
    @classmethod
    def _known_options(cls, options: dict[str, Option], info: ValidationInfo) -> dict[str, Option]:
        if "runtime" not in info.data or "device" not in info.data:
            return options
        return checked_options(info.data["runtime"], info.data["device"].split(":")[0], options)

    @field_validator("packages")
    @classmethod
    def _requirements(cls, packages: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if any(package.lstrip().startswith("-") for package in packages or []):
            raise ValueError("expected requirements such as onnxruntime==1.20.1, not options")
        return packages and [
            str(existing(package, folder_of(info))) if is_archive(package) else package
            for package in packages
        ]

    @field_validator("python", mode="before")
    @classmethod
    def _interpreter(cls, value: Any, info: ValidationInfo) -> Path | None:
        if value is None:
            return None
        on_path = isinstance(value, str) and not re.search(r"[/\\]", value) and shutil.which(value)
        return existing(on_path or value, folder_of(info))

    @model_validator(mode="after")
    def _one_environment(self) -> Self:
        if self.index and not self.packages:
            raise ValueError(
                "`index` is where `packages` come from; a GPU's index is `device: cuda:1`"
            )
        if self.threads and self.runtime == "onert":
            raise ValueError("onert cannot be held to `threads`: its convolutions use every CPU")
        if self.release and self.host == "python":
            raise ValueError("`release` goes with `host: cpp` or csharp; for Python use `packages`")
        return self

    @property
    def kind(self) -> str:
        """The device without its index."""
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int | None:
        number = self.device.partition(":")[2]
        return int(number) if number else None

    @property
    def on_cpu(self) -> bool:
        return self.kind in _CPU_DEVICES

    @property
    def label(self) -> str:
        return self.name or "-".join([self.runtime, self.device, *self.differences().values()])

    def differences(self) -> dict[str, str]:
        """What differs from the defaults, as parts of a name, by key."""
        python = self.python and hashlib.sha256(bytes(self.python)).hexdigest()[:4]
        parts = {
            "host": self.host != "python" and self.host,
            "precision": self.precision != "fp32" and self.precision,
            "threads": self.threads and f"t{self.threads}",
            "concurrency": self.concurrency and f"c{self.concurrency}",
            "options": "-".join(
                key if value is True else f"{key}={value}".lower()
                for key, value in self.options.items()
                if value is not False or self.runtime != "torch"
            ),
            "packages": "-".join(
                re.split(r"[/\\]", package)[-1].replace(" ", "") for package in self.packages or []
            ),
            "python": python and f"python.{python}",
            "release": self.release and self.release.name,
        }
        return {key: part for key, part in parts.items() if part}
