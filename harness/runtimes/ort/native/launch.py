"""ONNX Runtime from C++ and C#, on the library of the target's wheel or `release`."""

import os
import sys
from pathlib import Path

from harness.matrix.targets import Target
from harness.system.cache import Cache
from harness.system.hosts import cpp_host, csharp_host, library_path
from harness.system.processes.process import Launcher
from harness.system.progress import Progress
from harness.system.toolchains import first_file, missing, package_folder

_HERE = Path(__file__).parent
# Beside the wheel: where its Python package would load CUDA and cuDNN from.
_CUDA_FOLDERS = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib")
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


def launcher(target: Target, python: Launcher, cache: Cache, progress: Progress) -> Launcher:
    """Build the native host. `python` is the launcher of the target's environment."""
    wheel = package_folder(python, "onnxruntime")
    environment = {"HARNESS_ORT_LIBRARY": str(_library(target.release or wheel))}
    if target.kind == "cuda":
        environment |= library_path(wheel.parent, _CUDA_FOLDERS)
    if target.host == "csharp":
        host = csharp_host(target, _HERE / "csharp", cache, progress)
    else:
        headers = "ORT_INCLUDE", _headers(target.release)
        host = cpp_host(target, _HERE / "cpp", headers, cache, progress)
    return host.with_environment(environment)


def _headers(release: Path | None) -> Path:
    """Find ONNX Runtime's headers, which a release includes and a wheel does not."""
    named = os.environ.get("ONNXRUNTIME_ROOT")
    usual = [sys.prefix, os.environ.get("CONDA_PREFIX"), *_USUAL_PREFIXES]
    for root in filter(None, [release, *([named] if named else usual)]):
        if header := first_file(Path(root), _HEADER_FOLDERS, "onnxruntime_cxx_api.h"):
            return header.parent
    where = "are not under ONNXRUNTIME_ROOT" if named else "were not found"
    raise missing(f"the C++ host needs ONNX Runtime's headers, which {where}", _INSTALL_HEADERS)


def _library(root: Path) -> Path:
    name = _ORT_LIBRARY.get(sys.platform, "libonnxruntime.so*")
    if library := first_file(root, _LIBRARY_FOLDERS, name):
        return library
    remedy = "use a wheel of 1.19 or later, or set `release` to an unpacked release"
    raise missing(f"{root.name} holds no {name} for a native host", remedy)
