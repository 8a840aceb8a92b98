"""Find the tools and libraries that native code needs, or say how to install them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.protocol.failures import CellError, UnavailableError
from harness.system.processes.process import Launcher

_INSTALL = {
    "compiler": {
        "win32": "winget install Microsoft.VisualStudio.2022.BuildTools --override "
        '"--passive --add Microsoft.VisualStudio.WorkloadRecord.VCTools --includeRecommended"',
        "darwin": "xcode-select --install",
        "linux": "apt-get install g++ make",
    },
    "dotnet": {
        "win32": "winget install Microsoft.DotNet.SDK.8",
        "darwin": "brew install --cask dotnet-sdk",
        "linux": "apt-get install dotnet-sdk-8.0, or conda install -c conda-forge dotnet-sdk=8",
    },
}
_NO_COMPILER = re.compile(
    r"CMAKE_C(XX)?_COMPILER not set|No CMAKE_C(XX)?_COMPILER could be found"
    r"|CMAKE_MAKE_PROGRAM is not set|Could not find (the )?compiler"
)
_LOCATE = (
    "import importlib.util, sys; "
    "print(*importlib.util.find_spec(sys.argv[1]).submodule_search_locations, sep='\\n')"
)


def missing(reason: str, remedy: str, log: str = "") -> CellError:
    """Make the error for a tool or library that this machine lacks."""
    return UnavailableError(reason, phase="build", remedy=remedy, log=log)


def install_command(tool: str) -> str:
    return _INSTALL[tool].get(sys.platform, _INSTALL[tool]["linux"])


@contextmanager
def needing_a_compiler(what: str) -> Iterator[None]:
    """Say how to install a compiler, where CMake fails for the lack of one."""
    try:
        yield
    except CellError as error:
        if not _NO_COMPILER.search(error.log):
            raise
        reason = f"{what} needs a C++17 compiler, and CMake found none"
        raise missing(reason, install_command("compiler"), error.log) from error


def cmake() -> str:
    program = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if not program:
        raise missing("the C++ host is built with CMake, which was not found", "pip install cmake")
    return program


def dotnet() -> Path:
    root = os.environ.get("DOTNET_ROOT")
    program = (root and shutil.which("dotnet", path=root)) or shutil.which("dotnet")
    if not program:
        raise missing("the C# host needs .NET 8, which was not found", install_command("dotnet"))
    return Path(program).absolute()


def package_folder(python: Launcher, package: str) -> Path:
    """Return the folder from which the worker of `python` would import a package."""
    command = [*python.command[:-1], "-c", _LOCATE, package]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        return Path(answer.stdout.decode().splitlines()[0])
    except (OSError, subprocess.SubprocessError, IndexError) as error:
        reason = f"the target's environment has no {package}"
        raise missing(reason, f"pip install {package}, or add it to `packages`") from error


def first_file(root: Path, folders: tuple[str, ...], name: str) -> Path | None:
    """Find the first match of `name` in these folders of `root`. Both may be globs."""
    root = root.expanduser().absolute()
    files = (file for folder in folders for file in sorted(root.glob(f"{folder}/{name}")))
    return next(files, None)
