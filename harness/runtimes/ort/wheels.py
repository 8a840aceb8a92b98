"""ONNX Runtime's wheels, which overwrite each other: which is installed, and which is needed."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.results.records import Gpu

# All install into one folder, `onnxruntime`. The first that is present is the one worth keeping.
_WHEELS = (
    "onnxruntime-directml", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-qnn",
    "onnxruntime-rocm", "onnxruntime-migraphx", "onnxruntime-webgpu", "onnxruntime",
)  # fmt: skip
_CUDA_SYSTEMS = (("Windows", "AMD64"), ("Linux", "x86_64"), ("Linux", "aarch64"))
_SOFTWARE_ADAPTERS = ("microsoft basic", "microsoft remote", "microsoft hyper-v")
_FOR_DEVICE = {
    "cuda": "onnxruntime-gpu", "tensorrt": "onnxruntime-gpu", "directml": "onnxruntime-directml",
}  # fmt: skip


def installed_wheels() -> dict[str, str]:
    """Return the versions of the ONNX Runtime wheels in this environment, by name."""
    versions = {}
    for name in _WHEELS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def conflict() -> str | None:
    """Report wheels that have overwritten each other, which `pip check` does not detect."""
    wheels = installed_wheels()
    if len(wheels) < 2:
        return None
    keep, version = next(iter(wheels.items()))
    return (
        f"{' and '.join(wheels)} are installed together, and overwrite each other's files; "
        # Removing only one would delete files that the other needs.
        f"pip uninstall -y {' '.join(wheels)}, then pip install {keep}=={version}"
    )


def missing_packages(device: str) -> list[str]:
    """List the packages that this machine needs for `device`."""
    if device == "cpu":
        return []
    from harness.system.hardware import gpus  # reading a matrix must not wait for NVML

    system = (platform.system(), platform.machine())
    return missing_wheel(device, installed_wheels(), system, gpus.installed, gpus.has_nvidia)


def missing_wheel(
    kind: str,
    installed: Mapping[str, str],
    system: tuple[str, str],
    list_gpus: Callable[[], list["Gpu"]],
    has_nvidia: Callable[[], bool],
) -> list[str]:
    """Return the wheel to install for a device that is present but not supported by ours."""
    if kind == "cuda" and system in _CUDA_SYSTEMS and "onnxruntime-gpu" not in installed:
        wheel = "onnxruntime-gpu[cuda,cudnn]"
        present = has_nvidia()
    elif kind == "directml" and system[0] == "Windows" and "onnxruntime-directml" not in installed:
        wheel = "onnxruntime-directml"
        present = any(not gpu.name.lower().startswith(_SOFTWARE_ADAPTERS) for gpu in list_gpus())
    else:
        return []
    # The nearest release to ours, so that the cells differ in as little as possible.
    limit = "".join(f"<={version.partition('+')[0]}" for version in list(installed.values())[:1])
    return [wheel + limit] if present else []


def requirement(device: str, version: str, packages: Sequence[str]) -> str:
    """Return the smallest wheel that runs a cell: the target's, or else the device's."""
    wheels = [name for name in packages if name.startswith("onnxruntime")]
    wheels += [
        name
        for name, release in installed_wheels().items()
        if release.partition("+")[0] == version and device != "cpu"
    ]
    wheel = next(iter(wheels), _FOR_DEVICE.get(device, "onnxruntime"))
    return f"{wheel}[cuda,cudnn]" if wheel == "onnxruntime-gpu" and device != "cpu" else wheel
