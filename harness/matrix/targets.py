"""Define a target, which is one way to run a model."""

import hashlib
import re
import shutil
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from harness import registry
from harness.datamodel import DataModel
from harness.errors import canonical, suggest
from harness.matrix import limits
from harness.matrix.field_types import (
    Count,
    ExistingPath,
    Listed,
    Text,
    choice,
    existing,
    folder_of,
)
from harness.protocol.load import LIMITS, Load, limits_in_a_name, limits_of
from harness.protocol.runtime import EngineRuntime, Option, Runtime

SERVER_KEYS = ("workers", "max_batch", "batch_wait")
DURATIONS = (*LIMITS, "batch_wait")  # the keys that are milliseconds
AXES = (
    "runtime",
    "device",
    "host",
    "precision",
    "threads",
    "concurrency",
    "rate",
    *LIMITS,
    "served",
    *SERVER_KEYS,
    "url",
    "python",
    "release",
)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_HOST_ALIASES = {"py": "python", "c++": "cpp", "c#": "csharp", "cs": "csharp", "dotnet": "csharp"}
_PRECISION_ALIASES = {
    "f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "half": "fp16",
    "bfloat16": "bf16", "i8": "int8",
}  # fmt: skip

Host = Literal["python", "cpp", "csharp"]
Precision = Literal["fp32", "auto", "tf32", "fp16", "bf16", "int8", "int4"]


def runtime_name(value: Any) -> str:
    """Normalise a runtime's name: `PyTorch` and `onnxruntime` become `torch` and `ort`."""
    return canonical(value, tuple(registry.runtimes()), _runtime_spellings(), "runtime")


@cache
def _runtime_spellings() -> dict[str, str]:
    known = registry.runtimes()
    aliases = {alias: name for name, spec in known.items() for alias in spec.aliases}
    return aliases | {name: name for name in known}


def precision_name(value: Any) -> str:
    return canonical(value, get_args(Precision), _PRECISION_ALIASES, "precision")


def device_name(value: Any) -> str:
    """Normalise a device's name: `DML:1` and `GPU.1` become `directml:1` and `gpu:1`."""
    match = re.fullmatch(r"(\w+?)(?:[:.](\d{1,3}))?", str(value).strip().lower())
    if not match:
        raise ValueError(f"'{value}' is not a device; write it like cuda or cuda:1")
    aliases = (runtime.device_aliases.get(match[1]) for runtime in registry.runtimes().values())
    kind = next(filter(None, aliases), match[1])
    return f"{kind}:{int(match[2])}" if match[2] else kind


def parse_shorthand(text: str) -> dict[str, str]:
    """Turn a shorthand such as `ort-cuda:1`, or a server's address, into a target's keys."""
    word = text.strip().lower()
    if "://" in word:
        remote = next(name for name, spec in registry.runtimes().items() if spec.is_remote)
        return {"runtime": remote, "url": text.strip()}
    name = _runtime_spellings().get(word)
    if name and isinstance(registry.runtime(name), EngineRuntime):  # usually named with no device
        return {"runtime": name, "device": "cpu"}
    for spelling, name in _runtime_spellings().items():
        if match := re.fullmatch(rf"{re.escape(spelling)}[-_/ ](\w+(?:[:.]\d{{1,3}})?)", word):
            device = device_name(match[1])
            if registry.runtime(name).has_device(device.partition(":")[0]):
                return {"runtime": name, "device": device}
    known = [f"{n}-{device}" for n, spec in registry.runtimes().items() for device in spec.devices]
    raise ValueError(f"unknown target '{text}'; {suggest(text, known)}")


def requests_per_second(value: Any, expected: str = "requests a second") -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(/s|rps|qps|hz)?", str(value).strip().lower())
    if not match or not limits.RATES[0] <= float(match[1]) <= limits.RATES[1]:
        span = "from {:g} to {:,}".format(*limits.RATES)
        raise ValueError(f"expected {expected} {span}, not '{value}'")
    return float(match[1])


def rate_of(value: Any) -> float | Literal["max"]:
    if str(value).strip().lower() == "max":
        return "max"
    return requests_per_second(value, "max, or requests a second")


def _milliseconds(value: Any, info: ValidationInfo) -> Any:
    """Parse a time into milliseconds. Users must give a unit, as other times are seconds."""
    if info.context is None and isinstance(value, float):
        return value
    match = re.fullmatch(rf"({_NUMBER})\s*(us|µs|ms|s)", str(value).strip().lower())
    if not match or not 0 < float(match[1]) < 1e9:
        raise ValueError(f"expected a time with its unit, such as 50ms, not '{value}'")
    return float(match[1]) * {"ms": 1, "s": 1e3}.get(match[2], 1e-3)


def _milliseconds_or_none(value: Any, info: ValidationInfo) -> Any:
    return (
        0.0
        if re.fullmatch(r"[0.]+\s*(us|ms|s)?", str(value).strip())
        else _milliseconds(value, info)
    )


def _server_address(value: Any) -> str:
    """Normalise an API's address. One with no path gets the usual /v1."""
    url = urlsplit(str(value).strip())
    if url.username or url.password or url.query:
        raise ValueError("results hold the address, so put a key in the variable OPENAI_API_KEY")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(f"expected an address such as http://127.0.0.1:8080/v1, not '{value}'")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/') or '/v1'}"


Milliseconds = Annotated[float, BeforeValidator(_milliseconds)]


def is_archive(requirement: str) -> bool:
    """Say whether a requirement is a local wheel or sdist."""
    return requirement.endswith((".whl", ".tar.gz")) and "://" not in requirement


def from_home(value: Option) -> Option:
    """Spell a path in the home folder with ~, so that shared results do not name the user."""
    home = Path.home()
    if isinstance(value, str) and home.parent != home and Path(value).is_relative_to(home):
        return f"~/{Path(value).relative_to(home).as_posix()}"
    return value


def _in_a_name(value: Option) -> Option:
    if (spelt := from_home(value)) == value:
        return value
    return f"{Path(str(spelt)).name}.{hashlib.sha256(str(spelt).encode()).hexdigest()[:4]}"


class Target(DataModel):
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
    rate: Annotated[float | Literal["max"], BeforeValidator(rate_of)] | None = None
    max_p99: Milliseconds | None = None
    max_ttft: Milliseconds | None = None
    max_tpot: Milliseconds | None = None
    served: bool = False  # it is measured through its deployment's server
    workers: Annotated[Count, Field(le=256)] | None = None
    max_batch: Annotated[Count, Field(le=1024)] | None = None
    batch_wait: (
        Annotated[float, BeforeValidator(_milliseconds_or_none), Field(le=10_000)] | None
    ) = None
    url: Annotated[str, BeforeValidator(_server_address)] | None = None  # of a remote server
    options: dict[str, Option] = {}
    packages: Listed[Text] | None = None
    index: Text | Path | None = None  # the package index that `packages` come from
    python: Path | None = None
    release: ExistingPath | None = None  # an unpacked release, for a native host
    name: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _device_of_url(cls, keys: Any) -> Any:
        return {"device": "remote", **keys} if isinstance(keys, dict) and keys.get("url") else keys

    @field_validator("device")
    @classmethod
    def _device_of_runtime(cls, device: str, info: ValidationInfo) -> str:
        kind, _, number = device.partition(":")
        runtime = registry.runtimes().get(info.data.get("runtime", ""))
        if runtime and kind == "remote" and not runtime.has_device(kind):
            raise ValueError(f"{runtime.title} runs here, and takes no `url`")
        if runtime and not runtime.has_device(kind):
            hint = suggest(kind, runtime.devices)
            raise ValueError(f"{runtime.title} has no device '{kind}'; {hint}")
        if number and runtime and kind in runtime.cpu_devices:
            raise ValueError(f"{kind} takes no index")
        return device

    @field_validator("host")
    @classmethod
    def _host_of_runtime(cls, host: str, info: ValidationInfo) -> str:
        runtime = registry.runtimes().get(info.data.get("runtime", ""))
        if runtime and host not in runtime.hosts:
            raise ValueError(f"{runtime.title} has no {host} host; {suggest('', runtime.hosts)}")
        return host

    @field_validator("options")
    @classmethod
    def _known_options(cls, options: dict[str, Option], info: ValidationInfo) -> dict[str, Option]:
        if "runtime" not in info.data or "device" not in info.data:
            return options
        runtime, checked = registry.runtime(info.data["runtime"]), {}
        for key, given in options.items():
            if reserved := runtime.reserved_options.get(key.lower()):
                raise ValueError(f"set {key} with the target's `{reserved}`")
            value = _TRUTHS.get(str(given).lower(), given)
            value = str(Path(str(value)).expanduser()) if str(value).startswith("~/") else value
            name, value = runtime.check_option(info.data["device"].partition(":")[0], key, value)
            if name in checked:
                raise ValueError(f"{name} is given twice")
            checked[name] = value
        return checked

    @field_validator("packages")
    @classmethod
    def _requirements(cls, packages: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if any(package.lstrip().startswith("-") for package in packages or []):
            raise ValueError("expected requirements such as onnxruntime==1.20.1, not options")
        return packages and [
            str(existing(package, folder_of(info))) if is_archive(package) else package
            for package in packages
        ]

    @field_validator("index")
    @classmethod
    def _address_or_folder(cls, index: str | Path | None, info: ValidationInfo) -> Any:
        if index and not info.data.get("packages", True):
            raise ValueError("it is where `packages` come from; a GPU's index is `device: cuda:1`")
        return index if index is None or "://" in str(index) else existing(index, folder_of(info))

    @field_validator("python", mode="before")
    @classmethod
    def _interpreter(cls, value: Any, info: ValidationInfo) -> Path | None:
        if value is None:
            return None
        on_path = isinstance(value, str) and not re.search(r"[/\\]", value) and shutil.which(value)
        return existing(on_path or value, folder_of(info))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.threads and not self.runtime_spec.sets_threads:
            raise ValueError(f"{self.runtime_spec.title} does not support setting `threads`")
        if self.max_p99 and self.rate != "max":
            remedy = "to hold a fixed rate to a limit, use `pick --max-p99`"
            raise ValueError(f"`rate: max` and `max_p99` go together; {remedy}")
        if self.rate == "max" and not limits_of(self):
            others = "for a model that generates, `max_ttft` or `max_tpot` will do"
            raise ValueError(f"`rate: max` and `max_p99` go together; {others}")
        if self.release and self.host == "python":
            raise ValueError("`release` goes with `host: cpp` or csharp; for Python use `packages`")
        self._check_server_keys()
        return self

    def _check_server_keys(self) -> None:
        if self.runtime_spec.is_remote and not self.url:
            raise ValueError("it needs the server's `url`, such as http://127.0.0.1:8080/v1")
        if self.url and self.served:
            raise ValueError("`served` starts a server of its own, and `url` names a running one")
        if self.served and self.host != "python":
            raise ValueError("a deployment's server is Python, so `served` takes no other `host`")
        if given := [
            key for key in SERVER_KEYS if getattr(self, key) is not None and not self.served
        ]:
            raise ValueError(f"`{given[0]}` goes with `served: true`")
        if self.batch_wait and not self.max_batch:
            raise ValueError("`batch_wait` goes with `max_batch`")
        if self.workers and self.rate and self.concurrency:
            raise ValueError("with a `rate`, `concurrency` is the number of `workers`; give one")

    @property
    def is_called(self) -> bool:
        """Say whether its requests go over HTTP, to a server of ours or to a remote one."""
        return self.served or bool(self.url)

    @property
    def server_workers(self) -> int | None:
        return self.workers or (self.concurrency if self.served and self.rate else None)

    @property
    def runtime_spec(self) -> Runtime:
        return registry.runtime(self.runtime)

    @property
    def load(self) -> Load:
        return registry.load_of(self)

    @property
    def kind(self) -> str:
        """Return the device without its index."""
        return self.device.partition(":")[0]

    @property
    def device_index(self) -> int | None:
        number = self.device.partition(":")[2]
        return int(number) if number else None

    @property
    def on_cpu(self) -> bool:
        return self.kind in self.runtime_spec.cpu_devices

    @property
    def interleaves(self) -> bool:
        """Say whether the target's trials can be interleaved with other trials."""
        return self.on_cpu and self.load.interleaves and not self.served

    @property
    def label(self) -> str:
        """Return the target's name in every output."""
        return self.name or "-".join([self.runtime, self.device, *self.differences().values()])

    def indexed_label(self, index: object) -> str:
        """Name one of the several GPUs that a target with no index expands to."""
        plain = f"{self.runtime}-{self.kind}"
        if self.label.startswith(plain):
            return f"{plain}:{index}{self.label.removeprefix(plain)}"
        return f"{self.label}:{index}"

    def differences(self) -> dict[str, str]:
        """Return the settings that differ from the defaults, as parts of a name, by key."""
        python = self.python and hashlib.sha256(bytes(self.python)).hexdigest()[:4]
        parts = {
            "host": self.host != "python" and self.host,
            "precision": self.precision != "fp32" and self.precision,
            "threads": self.threads and f"t{self.threads}",
            "url": self.url and self.url.partition("://")[2].removesuffix("/v1"),
            "served": self.served and "served",
            "workers": self.workers and f"w{self.workers}",
            "max_batch": self.max_batch and f"b{self.max_batch}",
            "batch_wait": self.batch_wait is not None and f"wait={self.batch_wait:g}ms",
            "load": self.load.suffix,
            "limits": self.rate != "max" and limits_in_a_name(self),
            "options": "-".join(
                key if value is True else f"{key}={_in_a_name(value)}".lower()
                for key, value in self.options.items()
                if value is not self.runtime_spec.default_options.get(key)
            ),
            "packages": "-".join(
                re.split(r"[/\\]", package)[-1].replace(" ", "") for package in self.packages or []
            ),
            "python": python and f"python.{python}",
            "release": self.release and self.release.name,
        }
        return {key: part for key, part in parts.items() if part}
