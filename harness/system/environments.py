"""The Python environment of a trial or a conversion: ours, the user's, or one that uv builds."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness.digests import file_digest
from harness.matrix.targets import is_archive
from harness.system.builds import Build, built
from harness.system.cache import Cache
from harness.system.processes.process import BOOT, OWN_PYTHON, Launcher
from harness.system.progress import Progress

_UV_SETTINGS = {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}


def python_for(
    packages: Sequence[str],
    cache: Cache,
    progress: Progress,
    *,
    python: Path | None = None,
    index: str | None = None,
    why: str = "",
) -> Launcher:
    """Starts a worker in `python`, or in an environment of `packages` that is built on it.

    With neither, it is our own. `why` leads the announcement of a download.
    """
    if packages:
        base = python or Path(sys.executable)

        def fill(folder: Path) -> None:
            progress.notice(f"{why}downloading {', '.join(packages)} into its own environment")
            _install(base, packages, index, folder)

        key = [str(base.resolve()), [_identity(each) for each in packages], index]
        python = _interpreter(built(cache, "environment", key, fill))
    if python is None or str(python) == sys.executable:
        return OWN_PYTHON
    return Launcher((str(python), "-I", "-X", "utf8", str(BOOT)))


def _install(base: Path, requirements: Sequence[str], index: str | None, folder: Path) -> None:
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
