"""Build the C++ and C# workers, on first use."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from harness.digests import file_digest
from harness.matrix.targets import Target
from harness.system import toolchains
from harness.system.builds import Build, built
from harness.system.cache import Cache, folder_digests
from harness.system.processes.process import Launcher
from harness.system.progress import Progress

_CPP_WORKER = Path(__file__).parents[1] / "worker" / "cpp"
_SEARCH_PATH = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
_DOTNET_SETTINGS = {
    "DOTNET_NOLOGO": "1",
    "DOTNET_CLI_UI_LANGUAGE": "en",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",  # the SDK aborts where ICU is not installed
    "DOTNET_EnableDiagnostics": "0",  # a killed process would leave its debugger's pipes behind
}


def cpp_host(
    target: Target, backend: Path, definition: tuple[str, Path], cache: Cache, progress: Progress
) -> Launcher:
    """Build the C++ worker with the runtime's `backend` folder, and return its launcher.

    `definition` is the CMake variable that leads to the runtime's headers, and their folder.
    """
    what, (variable, headers) = f"the C++ host for {target.runtime_spec.title}", definition

    def fill(folder: Path) -> None:
        cmake, scratch = toolchains.cmake(), folder / "build"
        progress.stage(f"building {what}")
        build = Build(what, folder)
        settings = {"CMAKE_BUILD_TYPE": "Release", "RUNTIME": target.runtime}
        settings |= {"BACKEND": backend.as_posix(), variable: headers.as_posix()}
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        with toolchains.needing_a_compiler("the C++ host"):
            build.run(cmake, "-S", _CPP_WORKER, "-B", scratch, *definitions)
        build.run(cmake, "--build", scratch, "--config", "Release", "--parallel")
        build.run(cmake, "--install", scratch, "--config", "Release", "--prefix", folder)
        shutil.rmtree(scratch)

    header_digests = [file_digest(file) for file in sorted(headers.glob("*.*")) if file.is_file()]
    key = [
        folder_digests(_CPP_WORKER),
        folder_digests(backend),
        [str(headers), *header_digests],
        [sys.platform, platform.machine(), os.environ.get("CXX"), os.environ.get("CXXFLAGS")],
    ]
    name = "host.exe" if sys.platform == "win32" else "host"
    return Launcher((str(built(cache, "host", key, fill) / name),))


def csharp_host(target: Target, project: Path, cache: Cache, progress: Progress) -> Launcher:
    """Build the C# worker in `project`, and return its launcher."""
    what, dotnet = f"the C# host for {target.runtime_spec.title}", toolchains.dotnet()

    def fill(folder: Path) -> None:
        progress.stage(f"building {what}")
        build = Build(what, folder)
        sdks = build.run(dotnet, "--list-sdks")
        if not any(int(major) >= 8 for major in re.findall(r"^(\d+)\.", sdks, re.MULTILINE)):
            reason = "the C# host is built with the SDK of .NET 8 or later, which was not found"
            raise toolchains.missing(reason, toolchains.install_command("dotnet"))
        # A build writes beside its project, and the installed package may be read-only.
        scratch = shutil.copytree(project, folder / "build", copy_function=shutil.copyfile)
        scratch.chmod(0o755)
        options = ("-c", "Release", "--disable-build-servers", "--output", folder / "bin")
        build.run(dotnet, "build", scratch, *options, environment=_DOTNET_SETTINGS)
        shutil.rmtree(scratch)

    key = [folder_digests(project), str(dotnet.resolve())]
    program = built(cache, "host", key, fill) / "bin" / "host.dll"
    return Launcher((str(dotnet), str(program)), _DOTNET_SETTINGS)


def library_path(root: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return the variable that puts these folders first on the shared library path."""
    folders = [str(folder) for pattern in patterns for folder in sorted(root.glob(pattern))]
    return {_SEARCH_PATH: os.pathsep.join(filter(None, [*folders, os.environ.get(_SEARCH_PATH)]))}
