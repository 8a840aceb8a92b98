"""Find what a native host is built with and runs on. What is missing comes with its remedy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness.system.processes.process import Launcher
from harness.system.stopped import StoppedError

_INSTALL = {
    "compiler": {
        "win32": "winget install Microsoft.VisualStudio.2022.BuildTools --override "
        '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"',
        "darwin": "xcode-select --install",
        "linux": "apt-get install g++ make",
    },
    "dotnet": {
        "win32": "winget install Microsoft.DotNet.SDK.8",
        "darwin": "brew install --cask dotnet-sdk",
        "linux": "apt-get install dotnet-sdk-8.0, or conda install -c conda-forge dotnet-sdk=8",
    },
}
_INSTALL_HEADERS = (
    "conda create -p ort-headers -c conda-forge --no-deps onnxruntime-cpp=1.16.3, or unpack a "
    "release of ONNX Runtime, then set ONNXRUNTIME_ROOT to that folder"
)
_USUAL_PREFIXES = ("/usr/local", "/usr", "/opt/homebrew", "/opt/onnxruntime")
# As laid out by wheels, release archives, NuGet packages, conda and system packages.
_HEADER_FOLDERS = (
    "include", "include/onnxruntime", "include/onnxruntime/core/session", "build/native/include",
)  # fmt: skip
_LIBRARY_FOLDERS = ("capi", "lib", "lib64", "runtimes/*-x64/native", "Library/bin", ".")
_ORT_LIBRARY = {"win32": "onnxruntime.dll", "darwin": "libonnxruntime*.dylib"}
_CMAKE_FOLDERS = ("cmake", "runtime/cmake", "lib/cmake/*", "Library/lib/cmake/*")
_LOCATE = (
    "import importlib.util, sys; "
    "print(*importlib.util.find_spec(sys.argv[1]).submodule_search_locations, sep='\\n')"
)


def missing(reason: str, remedy: str, log: str = "") -> StoppedError:
    return StoppedError("unavailable", reason, phase="build", remedy=remedy, log=log)


def install_command(tool: str) -> str:
    return _INSTALL[tool].get(sys.platform, _INSTALL[tool]["linux"])


def cmake() -> str:
    found = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if not found:
        raise missing("the C++ host is built with CMake, which was not found", "pip install cmake")
    return found


def dotnet() -> Path:
    root = os.environ.get("DOTNET_ROOT")
    found = (root and shutil.which("dotnet", path=root)) or shutil.which("dotnet")
    if not found:
        raise missing("the C# host needs .NET 8, which was not found", install_command("dotnet"))
    return Path(found).absolute()


def package_folder(python: Launcher, package: str) -> Path:
    """Where the worker that `python` starts would import the package from."""
    command = [*python.command[:-1], "-c", _LOCATE, package]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return Path(answer.stdout.decode().splitlines()[0])
    except (OSError, subprocess.SubprocessError, IndexError) as error:
        reason = f"the target's environment has no {package}"
        raise missing(reason, f"pip install {package}, or add it to `packages`") from error


def ort_headers(release: Path | None) -> Path:
    """Wheels have no headers. A release brings its own."""
    named = os.environ.get("ONNXRUNTIME_ROOT")
    usual = [sys.prefix, os.environ.get("CONDA_PREFIX"), *_USUAL_PREFIXES]
    for root in filter(None, [release, *([named] if named else usual)]):
        if header := _first(Path(root), _HEADER_FOLDERS, "onnxruntime_cxx_api.h"):
            return header.parent
    where = "are not under ONNXRUNTIME_ROOT" if named else "were not found"
    raise missing(f"the C++ host needs ONNX Runtime's headers, which {where}", _INSTALL_HEADERS)


def ort_library(root: Path) -> Path:
    name = _ORT_LIBRARY.get(sys.platform, "libonnxruntime.so*")
    if library := _first(root, _LIBRARY_FOLDERS, name):
        return library
    remedy = "use a wheel of 1.19 or later, or set `release` to an unpacked release"
    raise missing(f"{root.name} holds no {name} for a native host", remedy)


def openvino_cmake_folder(root: Path) -> Path:
    if config := _first(root, _CMAKE_FOLDERS, "OpenVINOConfig.cmake"):
        return config.parent
    remedy = "use a newer wheel, or set `release` to an unpacked release"
    raise missing(f"{root.name} holds no OpenVINOConfig.cmake for the C++ host", remedy)


def _first(root: Path, folders: tuple[str, ...], name: str) -> Path | None:
    root = root.expanduser().absolute()
    return next((file for each in folders for file in sorted(root.glob(f"{each}/{name}"))), None)
