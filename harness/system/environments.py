"""The Python environment that a target runs in: ours, the user's, or one built for it with uv."""

import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from harness.matrix.targets import Target, is_archive
from harness.results.records import CellWarning, Gpu
from harness.system.builds import Build, built
from harness.system.cache import Cache, file_digest
from harness.system.hardware import gpus
from harness.system.processes.process import BOOT, OWN_PYTHON, Launcher
from harness.system.progress import Progress

# All install into one folder, `onnxruntime`. The first that is present is the one worth keeping.
_ORT_WHEELS = (
    "onnxruntime-directml", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-qnn",
    "onnxruntime-rocm", "onnxruntime-migraphx", "onnxruntime-webgpu", "onnxruntime",
)  # fmt: skip
_CUDA_SYSTEMS = (("Windows", "AMD64"), ("Linux", "x86_64"))
_SOFTWARE_ADAPTERS = ("microsoft basic", "microsoft remote", "microsoft hyper-v")
_UV_SETTINGS = {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}


def python_for(target: Target, cache: Cache, progress: Progress) -> Launcher:
    """Starts the Python worker in the target's environment, which is built first if need be."""
    python, packages, why = target.python, target.packages, ""
    if target.runtime == "ort" and not target.on_cpu and not python and not packages:
        system = (platform.system(), platform.machine())
        packages = missing_wheel(target.kind, ort_wheels(), system, gpus.installed)
        why = f"ort-{target.kind} needs another ONNX Runtime wheel than the installed one: "
    if packages:
        base = python or Path(sys.executable)

        def fill(folder: Path) -> None:
            progress.notice(f"{why}downloading {', '.join(packages)} into its own environment")
            _install(base, packages, target.index, folder)

        key = [str(base.resolve()), [_identity(each) for each in packages], target.index]
        python = _interpreter(built(cache, "environment", key, fill))
    if python is None or str(python) == sys.executable:
        return OWN_PYTHON
    return Launcher((str(python), "-I", "-X", "utf8", str(BOOT)))


def ort_wheels() -> dict[str, str]:
    """The versions of the ONNX Runtime wheels in our own environment, by name."""
    versions = {}
    for name in _ORT_WHEELS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def wheel_conflict() -> CellWarning | None:
    """Two wheels have overwritten each other, though `pip check` finds nothing wrong."""
    wheels = ort_wheels()
    if len(wheels) < 2:
        return None
    keep, version = next(iter(wheels.items()))
    return CellWarning(
        code="wheel_conflict",
        message=f"{' and '.join(wheels)} are installed together, and overwrite each other's files",
        # Removing only one would delete files that the other needs.
        remedy=f"pip uninstall -y {' '.join(wheels)}, then pip install {keep}=={version}",
    )


def missing_wheel(
    kind: str,
    installed: Mapping[str, str],
    system: tuple[str, str],
    list_gpus: Callable[[], list[Gpu]],
) -> list[str]:
    """What ONNX Runtime needs for a device that is present, where our own wheel is another."""
    if kind == "cuda" and system in _CUDA_SYSTEMS and "onnxruntime-gpu" not in installed:
        wheel = "onnxruntime-gpu[cuda,cudnn]"
        # NVML alone tells a GPU's memory, and it answers only where NVIDIA's driver works.
        present = any(gpu.memory_bytes for gpu in list_gpus())
    elif kind == "directml" and system[0] == "Windows" and "onnxruntime-directml" not in installed:
        wheel = "onnxruntime-directml"
        present = any(not gpu.name.lower().startswith(_SOFTWARE_ADAPTERS) for gpu in list_gpus())
    else:
        return []
    # The nearest release to ours, so that the cells differ in as little as possible.
    limit = "".join(f"<={version.partition('+')[0]}" for version in list(installed.values())[:1])
    return [wheel + limit] if present else []


def _install(base: Path, requirements: list[str], index: str | None, folder: Path) -> None:
    from uv import find_uv_bin

    names = ", ".join(Path(each).name if is_archive(each) else each for each in requirements)
    remedy = "check the target's `packages` and `index`, and the network"
    build = Build(f"the environment for {names}", folder, remedy)
    uv = partial(build.run, find_uv_bin(), environment=_UV_SETTINGS)
    # Relocatable, since the folder is renamed once it is whole.
    uv("venv", "--relocatable", "--no-project", "--python", base, folder / "venv")
    uv(
        *("pip", "install", "--python", _interpreter(folder)),
        "--compile-bytecode",  # or the first trial's import time would include compiling
        *(["--index", index] if index else []),
        *("--", *requirements, "numpy"),
    )


def _interpreter(folder: Path) -> Path:
    return folder / "venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def _identity(requirement: str) -> str:
    """A wheel that was built again under the same name is another package."""
    if is_archive(requirement):
        with suppress(OSError):
            return file_digest(Path(requirement))
    return requirement
