"""OpenVINO from C++, on the libraries of the target's wheel or `release`."""

from pathlib import Path

from harness.matrix.targets import Target
from harness.system.cache import Cache
from harness.system.hosts import cpp_host, library_path
from harness.system.processes.process import Launcher
from harness.system.progress import Progress
from harness.system.toolchains import first_file, missing, package_folder

_CMAKE_FOLDERS = ("cmake", "runtime/cmake", "lib/cmake/*", "Library/lib/cmake/*")
_LIBRARY_FOLDERS = (
    "libs", "runtime/lib/*", "runtime/lib/*/Release", "runtime/bin/*/Release",
    "runtime/3rdparty/tbb/lib", "runtime/3rdparty/tbb/bin",
)  # fmt: skip


def launcher(target: Target, python: Launcher, cache: Cache, progress: Progress) -> Launcher:
    """Build the native host. `python` is the launcher of the target's environment."""
    root = target.release or package_folder(python, "openvino")
    if not (config := first_file(root, _CMAKE_FOLDERS, "OpenVINOConfig.cmake")):
        remedy = "use a newer wheel, or set `release` to an unpacked release"
        raise missing(f"{root.name} holds no OpenVINOConfig.cmake for the C++ host", remedy)
    backend, definition = Path(__file__).with_name("cpp"), ("OpenVINO_DIR", config.parent)
    host = cpp_host(target, backend, definition, cache, progress)
    return host.with_environment(library_path(root, _LIBRARY_FOLDERS))
