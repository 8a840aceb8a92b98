"""The Python environment of a trial or a conversion: ours, the user's, or one that uv builds."""

import json
import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from harness.digests import file_digest
from harness.matrix.targets import is_archive
from harness.protocol.failures import CellError
from harness.protocol.requirements import Borrowed, Requirement, SourceBuild
from harness.system.builds import Build, built
from harness.system.cache import Cache
from harness.system.hardware.machine import instruction_sets
from harness.system.processes import deadline
from harness.system.processes.process import BOOT, OWN_PYTHON, Launcher
from harness.system.progress import Progress

_UV_SETTINGS = {"UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
_SOURCES = "sources.json"
_CHECK_PACKAGES = "check the target's `packages` and `index`, and the network"
_EXPORTER_NEEDS = ("pydantic>=2.11", "pillow>=11", "pyyaml>=6", "ml-dtypes>=0.5")  # and NumPy


def python_for(
    packages: Sequence[Requirement],
    cache: Cache,
    progress: Progress,
    *,
    python: Path | None = None,
    index: str | Path | None = None,
    why: str = "",
    named: Sequence[Requirement] = (),
) -> Launcher:
    """Return a launcher for `python`, or for an environment of `packages` built on it.

    With neither, our own Python is used. A download's notice starts with `why` and lists `named`.
    """
    sources = {}
    if packages:
        base, address = python or Path(sys.executable), _address(index)

        def fill(folder: Path) -> None:
            names = ", ".join(_shown(named or packages))
            untimed = "; the time limit waits for it" if deadline.left() < math.inf else ""
            progress.notice(f"{why}downloading {names} into its own environment{untimed}")
            _install(base, packages, address, folder, progress)

        folder = built(cache, "environment", _key(base, packages, address), fill)
        python, sources = _interpreter(folder), json.loads((folder / _SOURCES).read_bytes())
    if python is None or str(python) == sys.executable:
        return OWN_PYTHON
    return Launcher((str(python), "-I", "-X", "utf8", str(BOOT)), package_sources=sources)


def own_python(packages: Sequence[Requirement], cache: Cache, progress: Progress) -> Launcher:
    """Return a launcher for a runtime's or format's `packages`, or ours if there are none."""
    needs = [*packages, *_EXPORTER_NEEDS] if packages else []
    why = "once, for a runtime or its converter, which may take gigabytes: "
    try:
        return python_for(needs, cache, progress, why=why, named=packages)
    except CellError as error:
        if error.remedy == _CHECK_PACKAGES:
            error.remedy = "check the network, and that these exist for this system and Python"
        raise


def is_built(packages: Sequence[Requirement], cache: Cache) -> bool:
    """Return whether `own_python` has nothing to download."""
    return not packages or has_environment([*packages, *_EXPORTER_NEEDS], cache)


def has_environment(
    packages: Sequence[Requirement],
    cache: Cache,
    python: Path | None = None,
    index: str | Path | None = None,
) -> bool:
    """Return whether `python_for` has nothing to download."""
    key = _key(python or Path(sys.executable), packages, _address(index))
    return not packages or cache.has("environment", key)


def _address(index: str | Path | None) -> str | None:
    return index.as_uri() if isinstance(index, Path) else index


def _key(base: Path, packages: Sequence[Requirement], index: str | None) -> object:
    return [str(base.resolve()), [_identity(package) for package in packages], index, _SOURCES]


def _plain(packages: Sequence[Requirement]) -> list[str]:
    return [package for package in packages if isinstance(package, str)]


def _shown(packages: Sequence[Requirement]) -> list[str]:
    """Name an environment by the library that is compiled in it, or else by its packages."""
    return [p.source for p in packages if isinstance(p, SourceBuild)] or _plain(packages)


def _install(
    base: Path, packages: Sequence[Requirement], index: str | None, folder: Path, progress: Progress
) -> None:
    from uv import find_uv_bin

    requirements = _plain(packages)
    compiled = [package for package in packages if isinstance(package, SourceBuild)]
    names = ", ".join(Path(name).name if is_archive(name) else name for name in _shown(packages))
    build = Build(f"the environment for {names}", folder, _CHECK_PACKAGES, progress)
    uv = partial(build.run, find_uv_bin(), environment=_UV_SETTINGS)
    # Relocatable, since the folder is renamed once it is whole.
    uv("venv", "--relocatable", "--no-project", "--python", base, folder / "venv")
    sources = _sources(build, requirements, index, folder) if index else {}
    (folder / _SOURCES).write_text(json.dumps(sources), encoding="utf-8")
    # As a flag, it would replace the user's own indexes.
    indexes = " ".join(filter(None, [index, os.environ.get("UV_INDEX")]))
    borrowed = [package.name for package in packages if isinstance(package, Borrowed)]
    (folder / "borrowed.txt").write_text("\n".join(borrowed), encoding="utf-8")
    uv(
        *("pip", "install", "--python", _interpreter(folder)),
        *(["--excludes", "borrowed.txt"] if borrowed else []),
        "--compile-bytecode",  # or the first trial's import time would include compiling
        *("--", *requirements, "numpy"),
        environment=_UV_SETTINGS | ({"UV_INDEX": indexes} if index else {}),
    )
    for library in compiled:
        resolve_name(library.function)(build, _interpreter(folder), library)


def _sources(build: Build, requirements: Sequence[str], index: str, folder: Path) -> dict[str, str]:
    """Find each requirement's index. uv silently skips one that lacks it or is mistyped."""
    from uv import find_uv_bin

    index_only = _UV_SETTINGS | dict.fromkeys(("UV_INDEX", "UV_EXTRA_INDEX_URL"), index)
    index_only |= {"UV_DEFAULT_INDEX": index, "UV_FIND_LINKS": str(folder)}
    shown = re.sub(r"(?<=://)[^/@\s]+@", "", index)
    sources = {package: "the default index" for package in requirements if not is_archive(package)}
    cause = ""
    for package in sources:
        try:
            build.run(
                *(find_uv_bin(), "pip", "install", "--dry-run", "--no-deps", "--no-config"),
                *("--python", _interpreter(folder), "--", package),
                environment=index_only,
            )
            sources[package] = shown
        except CellError:
            cause = build.last_cause
    if sources and shown not in sources.values():
        raise build.failed(f"the index {shown} does not answer with any of them ({cause})")
    return sources


def _interpreter(folder: Path) -> Path:
    return folder / "venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def _identity(requirement: Requirement) -> str:
    """Identify a requirement: a local wheel by its content, and a compiled one with its CPU."""
    if isinstance(requirement, SourceBuild):
        return f"{requirement} {instruction_sets()}"
    if isinstance(requirement, Borrowed):
        return str(requirement)
    if is_archive(requirement):
        with suppress(OSError):
            return file_digest(Path(requirement))
    return requirement
