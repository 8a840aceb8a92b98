"""The C++ and C# workers: built on first use, and run on the library of the target's wheel."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from harness.matrix.targets import RUNTIMES, Target
from harness.system import toolchains
from harness.system.builds import Build, built
from harness.system.cache import Cache, file_digest, folder_digests
from harness.system.processes.process import Launcher
from harness.system.progress import Progress
from harness.system.stopped import StoppedError

_PACKAGE = Path(__file__).parents[1]
_SEARCH_PATH = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
# Beside ONNX Runtime's wheel: where its Python package would load CUDA and cuDNN from.
_CUDA_FOLDERS = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64", "torch/lib")
_OPENVINO_FOLDERS = (
    "libs", "runtime/lib/*", "runtime/lib/*/Release", "runtime/bin/*/Release",
    "runtime/3rdparty/tbb/lib", "runtime/3rdparty/tbb/bin",
)  # fmt: skip
_NO_COMPILER = re.compile(
    r"CMAKE_CXX_COMPILER not set|No CMAKE_CXX_COMPILER could be found|CMAKE_MAKE_PROGRAM is not set"
)
_DOTNET_SETTINGS = {
    "DOTNET_NOLOGO": "1",
    "DOTNET_CLI_UI_LANGUAGE": "en",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",  # the SDK aborts where ICU is not installed
    "DOTNET_EnableDiagnostics": "0",  # a killed process would leave its debugger's pipes behind
}


def host_for(target: Target, python: Launcher, cache: Cache, progress: Progress) -> Launcher:
    """Starts the target's native host. `python` starts the worker of the target's environment."""
    if target.runtime == "openvino":
        root = target.release or toolchains.package_folder(python, "openvino")
        config = toolchains.openvino_cmake_folder(root)
        program = _cpp("openvino", "OpenVINO_DIR", config, cache, progress)
        return Launcher((str(program),), _searching(root, _OPENVINO_FOLDERS))

    wheel = toolchains.package_folder(python, "onnxruntime")
    environment = {"HARNESS_ORT_LIBRARY": str(toolchains.ort_library(target.release or wheel))}
    if target.kind == "cuda":
        environment |= _searching(wheel.parent, _CUDA_FOLDERS)
    if target.host == "csharp":
        dotnet = toolchains.dotnet()
        program = _csharp(dotnet, cache, progress)
        return Launcher((str(dotnet), str(program)), environment | _DOTNET_SETTINGS)
    program = _cpp("ort", "ORT_INCLUDE", toolchains.ort_headers(target.release), cache, progress)
    return Launcher((str(program),), environment)


def _cpp(runtime: str, variable: str, found: Path, cache: Cache, progress: Progress) -> Path:
    """`found` is the folder of the runtime's headers or CMake files, which `variable` passes on."""
    what = f"the C++ host for {RUNTIMES[runtime].title}"

    def fill(folder: Path) -> None:
        cmake, scratch = toolchains.cmake(), folder / "build"
        progress.stage(f"building {what}")
        build = Build(what, folder)
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "RUNTIME": runtime,
            "BACKEND": (_PACKAGE / "runtimes" / runtime / "native/cpp").as_posix(),
            variable: found.as_posix(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        try:
            build.run(cmake, "-S", _PACKAGE / "worker/cpp", "-B", scratch, *definitions)
        except StoppedError as error:
            if not _NO_COMPILER.search(error.log):
                raise
            reason = "the C++ host needs a C++17 compiler, and CMake found none"
            remedy = toolchains.install_command("compiler")
            raise toolchains.missing(reason, remedy, error.log) from error
        build.run(cmake, "--build", scratch, "--config", "Release", "--parallel")
        build.run(cmake, "--install", scratch, "--config", "Release", "--prefix", folder)
        shutil.rmtree(scratch)

    key = [
        folder_digests(_PACKAGE / "worker/cpp"),
        folder_digests(_PACKAGE / "runtimes" / runtime / "native/cpp"),
        [str(found), *(file_digest(file) for file in sorted(found.glob("*.*")) if file.is_file())],
        [sys.platform, platform.machine(), os.environ.get("CXX"), os.environ.get("CXXFLAGS")],
    ]
    return built(cache, "host", key, fill) / ("host.exe" if sys.platform == "win32" else "host")


def _csharp(dotnet: Path, cache: Cache, progress: Progress) -> Path:
    what = "the C# host for ONNX Runtime"

    def fill(folder: Path) -> None:
        progress.stage(f"building {what}")
        build = Build(what, folder)
        sdks = build.run(dotnet, "--list-sdks")
        if not any(int(major) >= 8 for major in re.findall(r"^(\d+)\.", sdks, re.MULTILINE)):
            reason = "the C# host is built with the SDK of .NET 8 or later, which was not found"
            raise toolchains.missing(reason, toolchains.install_command("dotnet"))
        # A build writes beside its project, and the installed package may be read-only.
        scratch = shutil.copytree(
            _PACKAGE / "runtimes/ort/native/csharp", folder / "build", copy_function=shutil.copyfile
        )
        scratch.chmod(0o755)
        options = ("-c", "Release", "--disable-build-servers", "--output", folder / "bin")
        build.run(dotnet, "build", scratch, *options, environment=_DOTNET_SETTINGS)
        shutil.rmtree(scratch)

    key = [folder_digests(_PACKAGE / "runtimes/ort/native/csharp"), str(dotnet.resolve())]
    return built(cache, "host", key, fill) / "bin" / "host.dll"


def _searching(root: Path, patterns: Iterable[str]) -> dict[str, str]:
    """The variable that makes the system look for shared libraries in these folders first."""
    folders = [str(each) for pattern in patterns for each in sorted(root.glob(pattern))]
    return {_SEARCH_PATH: os.pathsep.join(filter(None, [*folders, os.environ.get(_SEARCH_PATH)]))}
