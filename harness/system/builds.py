"""Run the tools that build environments and hosts, and keep what they print."""

import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from harness.digests import digest
from harness.protocol.failures import CellError
from harness.system.cache import ABOUT, Cache
from harness.system.disks import disk_error
from harness.system.processes import deadline
from harness.system.processes.containment import SPAWN_OPTIONS, Container
from harness.system.processes.process import child_environment
from harness.system.progress import Progress

_TIMEOUT = 3600  # a build may download several gigabytes
_WATCHED_EVERY = 2  # seconds
_MAX_REASON_LENGTH = 400
# Each tool starts a paragraph with its first error; uv goes on with the causes.
_FIRST_ERROR = re.compile(
    r"^(?:error:| *× |CMake Error)(?:.|\n(?=[ \t]))*|\b(?:fatal )?error(?: [A-Z]+\d+)?: .*",
    re.MULTILINE,
)
_failures: WeakKeyDictionary[Cache, dict[str, CellError]] = WeakKeyDictionary()


class Build:
    """Runs the steps that fill one cache entry. A failure carries the log of all steps."""

    def __init__(
        self, what: str, folder: Path, remedy: str | None = None, progress: Progress | None = None
    ) -> None:
        self._what, self.folder, self._remedy = what, folder, remedy
        self.progress = progress or Progress()
        self._log = self.last_cause = ""
        (folder / ABOUT).write_text(what, encoding="utf-8")

    def run(
        self,
        *words: str | Path,
        environment: Mapping[str, str] | None = None,
        watch: Callable[[str], None] = lambda output: None,
    ) -> str:
        """Run one step and return its output. `watch` gets the output so far, now and then."""
        command = [str(word) for word in words]
        self._log += f"$ {shlex.join(command)}\n"
        try:
            code, output = _run_contained(command, self.folder, environment or {}, watch)
        except OSError as error:
            raise self.failed(f"cannot start {Path(command[0]).name}: {error.strerror}") from error
        self._log += output
        if code is None:
            raise self.failed(f"still not finished after {_TIMEOUT} s")
        if code:
            raise self.failed(_cause(output) or f"{Path(command[0]).name} exited with code {code}")
        return output

    def failed(self, cause: str) -> CellError:
        self.last_cause = cause
        reason = f"cannot build {self._what}: {cause}"
        return CellError(reason, phase="build", remedy=self._remedy, log=self._log)


def built(cache: Cache, kind: str, key: object, fill: Callable[[Path], None]) -> Path:
    """Return a cache entry, building it if needed. A failed build is not retried."""
    failures, name = _failures.setdefault(cache, {}), digest([kind, key])
    if name not in failures:
        try:
            # Verified by size: hashing an environment would take seconds.
            with deadline.paused():  # it is built once, and is no part of any one command's work
                return cache.entry(kind, key, fill, lambda file: str(file.stat().st_size))
        except CellError as error:
            failures[name] = error
        except OSError as error:
            failures[name] = disk_error(error, cache.root, "build")
    raise failures[name]


def _run_contained(
    command: list[str], folder: Path, environment: Mapping[str, str], watch: Callable[[str], None]
) -> tuple[int | None, str]:
    """Run a command and kill its children. Return the exit code (None on timeout) and output."""
    log, code = folder / "output.txt", None
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=child_environment(environment),
            **SPAWN_OPTIONS,
        )
    container = Container(process.pid)
    try:
        for _ in range(_TIMEOUT // _WATCHED_EVERY):
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(_WATCHED_EVERY)
                break
            watch(log.read_text("utf-8", "replace"))
    finally:
        container.kill()
        container.release()
        process.wait()
    text = log.read_text("utf-8", "replace")
    log.unlink()
    return code, text


def _cause(output: str) -> str:
    match = _FIRST_ERROR.search(output)
    text = match[0] if match else output.strip().rpartition("\n")[2]
    text = re.sub(r"\s*(?:[├╰]─▶|Caused by:|cause:)", ":", text)
    text = " ".join(re.sub(r"^error:|[×│]", " ", text).split()).removesuffix(".")
    half = _MAX_REASON_LENGTH // 2
    return text if len(text) <= _MAX_REASON_LENGTH else f"{text[:half]} ... {text[-half:]}"
