"""Run exporter tasks in processes of their own, and cache what they make."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from harness import scratch
from harness.build.requests import ExporterJob, Request
from harness.digests import by_content, digest, file_digest, visible_files
from harness.protocol.failures import CellError
from harness.protocol.requirements import Requirement
from harness.registry import mount, runtimes
from harness.system.cache import Cache
from harness.system.disks import disk_error
from harness.system.environments import own_python
from harness.system.hardware.machine import thread_limit
from harness.system.processes.process import SHARING_CPUS, Launcher, Process
from harness.system.progress import Progress
from harness.system.stamps import Stamps, check_unchanged

Answer = TypeVar("Answer", bound=BaseModel)

# A `timeout` sized for a small model's trial would not even cover importing the export tools.
_SHORTEST_TIMEOUT = 120


@cache
def _installed() -> list[str]:
    """List every installed package with its version: a factory or a converter may import any."""
    return sorted({entry.name for folder in sys.path for entry in Path(folder).glob("*.dist-info")})


@cache
def _code(package: str) -> str:
    """Digest a package's source code, which can change with no new version."""
    homes = [Path(folder, name) for name, folder in mount(package).items()]
    files = [file for home in homes for file in (*home.rglob("*.py"), home.with_suffix(".py"))]
    return digest([file_digest(file) for file in sorted(files) if file.is_file()])


def _within_quota() -> dict[str, str]:
    """Return the variables without which each tool would start a thread for every core."""
    limit = thread_limit()
    names = (name for runtime in runtimes().values() for name in runtime.thread_variables)
    return dict.fromkeys(names, str(limit)) if limit else {}


@dataclass
class _Shared:
    on: bool = False
    idle: Process | None = None
    workers: dict[Launcher, Process] = field(default_factory=dict)  # idle references


class NotCachedError(Exception):
    """An exporter that may only read the cache would have to make an entry."""


class Exporter:
    """Runs one command's tasks in exporter processes, and caches their answers."""

    def __init__(
        self, store: Cache, progress: Progress, timeout: float, only_cached: bool = False
    ) -> None:
        self.cache, self.progress, self._only_cached = store, progress, only_cached
        self._timeout = max(timeout, _SHORTEST_TIMEOUT)
        self._failures: dict[str, CellError] = {}
        self._digests: dict[Path, object] = {}
        self._sources: Stamps = {}
        self._shared = _Shared()

    def share(self) -> None:
        """Let tasks share a process, where they can, until the next column is prepared."""
        self._shared.on = True

    def close(self) -> None:
        self._stop_sharing()
        while self._shared.workers:
            self._shared.workers.popitem()[1].close()

    def _stop_sharing(self) -> None:
        process, self._shared.idle, self._shared.on = self._shared.idle, None, False
        if process:
            process.close()

    @contextmanager
    def sharing(self) -> Iterator[None]:
        self.share()
        try:
            yield
        finally:
            self._stop_sharing()

    @contextmanager
    def worker(
        self, launcher: Launcher, job: dict[str, Any], timeout: float, reusable: bool
    ) -> Iterator[Process]:
        """Give an untimed job to a worker. A `reusable` one stays, so it imports only once."""
        launcher = launcher.with_environment({**SHARING_CPUS, **job["settings"]["environment"]})
        if process := self._shared.workers.pop(launcher, None) if reusable else None:
            process.go_on(job)
        with ExitStack() as ending:
            yield (process := ending.enter_context(process or Process(launcher, job, timeout)))
            if reusable and self._shared.on:
                self._shared.workers[launcher] = process
                ending.pop_all()

    def reading(self, sources: Stamps) -> "Exporter":
        """Return an exporter that stores and answers nothing once one of these files changes."""
        exporter = copy.copy(self)
        exporter._sources = sources
        return exporter

    def cached(
        self,
        task: Request,
        answer: type[Answer],
        stage: str,
        content: str = "",
        packages: Sequence[Requirement] = (),
    ) -> tuple[Answer, Path]:
        """Return a task's answer and folder, from the cache if possible.

        `content` identifies the model, whatever its path. With `packages`, the task runs in an
        environment that has them.
        """
        given = self.by_content(task.model_dump(exclude={"recipe", "path"}))
        key = [given, content, list(map(str, packages)), [_code(name) for name in mount(task.code)]]
        folder = self.entry(task.kind, key, lambda out: self._perform(task, out, stage, packages))
        return answer.model_validate_json((folder / "answer.json").read_bytes()), folder

    def fresh(
        self, task: Request, answer: type[Answer], stage: str, packages: Sequence[Requirement] = ()
    ) -> tuple[Answer, Path]:
        """Run a task without the cache, since its answer depends on more than its fields."""
        try:
            folder = scratch.until_exit("task")
        except OSError as error:
            raise disk_error(error, None, task.kind) from error
        self._perform(task, folder, stage, packages)
        return answer.model_validate_json((folder / "answer.json").read_bytes()), folder

    def entry(
        self, kind: str, key: object, build: Callable[[Path], None], kept: bool = True
    ) -> Path:
        """Return a cache entry's folder. Unless `kept`, it serves this command alone.

        What fails once is not tried again by this command.
        """

        def checked(out: Path) -> None:
            if self._only_cached and kind != "inputs":  # which take only a moment
                raise NotCachedError
            try:
                build(out)
            finally:  # a change also explains a failure
                check_unchanged(self._sources)

        check_unchanged(self._sources)
        name = digest([kind, key])
        if name not in self._failures:
            try:
                store = self.cache if kept else self.cache.temporary
                return store.entry(kind, [key, _installed(), _code("harness")], checked)
            except CellError as error:
                if error.status == "crashed" and error.external:
                    raise  # it may have been ended only because nothing needed it then
                self._failures[name] = error
            except OSError as error:
                self._failures[name] = disk_error(error, self.cache.root, kind)
        raise self._failures[name]

    def by_content(self, value: Any) -> Any:
        """Return the value with each path replaced by a digest of that path's content."""
        check_unchanged(self._sources)
        return by_content(value, self._content)

    def _content(self, path: Path) -> object:
        if path not in self._digests and path.is_dir():  # of images
            readable = (file for file in visible_files(path) if os.access(file, os.R_OK))
            self._digests[path] = {file.name: file_digest(file) for file in readable}
        elif path not in self._digests:
            self._digests[path] = file_digest(path)
        return self._digests[path]

    def _perform(
        self, task: Request, out: Path, stage: str, packages: Sequence[Requirement] = ()
    ) -> None:
        python = own_python(packages, self.cache, self.progress)
        self.progress.stage(stage)
        job = ExporterJob.model_validate({"task": task, "out": out, "mount": mount(task.code)})
        if packages and getattr(task, "recipe", None):
            job.libraries = [folder for folder in sys.path if folder.endswith("-packages")]
        launcher = replace(python, after=("harness.build.exporter_process",))
        launcher = launcher.with_environment(SHARING_CPUS | _within_quota())
        data = job.model_dump(mode="json")
        shared = self._shared.on and task.can_share and not packages
        if shared and (process := self._shared.idle):
            self._shared.idle = None
            process.go_on(data)
        else:
            process = Process(launcher, data, self._timeout)
        with ExitStack() as ending:
            ending.enter_context(process)
            process.writes_to = out if out.is_relative_to(self.cache.root) else None
            process.wait_for("result")
            if shared:
                self._shared.idle = process
                ending.pop_all()


def made_files(entry: Path) -> list[Path]:
    """List the files that a task left in its cache entry: a model and its weights."""
    bookkeeping = entry / "answer.json", entry / "manifest.json"
    return [file for file in entry.rglob("*") if file.is_file() and file not in bookkeeping]
