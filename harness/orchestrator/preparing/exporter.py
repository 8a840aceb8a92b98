"""Run exporter tasks, each in its own process, and cache what they make."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from harness.system.cache import Cache, digest, file_digest, folder_digests
from harness.system.processes.process import EXPORTER, Process
from harness.system.progress import Progress
from harness.system.stopped import StoppedError
from harness.tasks import ExporterJob, Task

Answer = TypeVar("Answer", bound=BaseModel)

_TOOLS = """
    torch torchvision onnx onnxscript onnxruntime onnxruntime-gpu onnxruntime-directml openvino
    numpy pillow nncf timm transformers tico
"""
# A `timeout` sized for a small model's trial would not even cover importing the export tools.
_SHORTEST_TIMEOUT = 120


@cache
def tool_versions() -> dict[str, str]:
    """Everything whose change could change an export, our own code included."""
    package = Path(__file__).parents[2]
    code = sorted(package.rglob("*.py"))
    versions = {"harness": digest([file_digest(file) for file in code])}
    for tool in _TOOLS.split():
        with suppress(metadata.PackageNotFoundError):
            versions[tool] = metadata.version(tool)
    return versions


class Exporter:
    def __init__(self, store: Cache, progress: Progress, timeout: float) -> None:
        self.cache, self.progress = store, progress
        self._timeout = max(timeout, _SHORTEST_TIMEOUT)
        self._failures: dict[str, StoppedError] = {}
        self._digests: dict[Path, object] = {}

    def cached(
        self, task: Task, answer: type[Answer], stage: str, content: str = ""
    ) -> tuple[Answer, Path]:
        """The answer and its folder. `content` stands for the model, wherever it lies."""
        key = [self.by_content(task.model_dump(exclude={"source", "path"})), content]
        folder = self.entry(task.task, key, lambda out: self._perform(task, out, stage))
        return answer.model_validate_json((folder / "answer.json").read_bytes()), folder

    def fresh(self, task: Task, answer: type[Answer], stage: str) -> tuple[Answer, Path]:
        folder = Path(tempfile.mkdtemp(prefix="harness-task-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        self._perform(task, folder, stage)
        return answer.model_validate_json((folder / "answer.json").read_bytes()), folder

    def entry(self, kind: str, key: object, build: Callable[[Path], None]) -> Path:
        """A cache entry. What fails once is not tried again by this command."""
        name = digest([kind, key])
        if name not in self._failures:
            try:
                return self.cache.entry(kind, [key, tool_versions()], build)
            except StoppedError as error:
                self._failures[name] = error
            except OSError as error:
                reason = f"cannot write to the cache: {error.strerror}"
                remedy = "free some space, or move the cache with HARNESS_CACHE"
                self._failures[name] = StoppedError("failed", reason, phase=kind, remedy=remedy)
        raise self._failures[name]

    def by_content(self, value: Any) -> Any:
        """The value with each path replaced by a digest of what lies there."""
        if isinstance(value, Path):
            if value not in self._digests:
                found = folder_digests(value) if value.is_dir() else file_digest(value)
                self._digests[value] = found
            return self._digests[value]
        if isinstance(value, dict):  # as pairs, since the order of inputs matters
            return [[key, self.by_content(item)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self.by_content(item) for item in value]
        return value

    def _perform(self, task: Task, out: Path, stage: str) -> None:
        self.progress.stage(stage)
        job = ExporterJob(task=task, out=out).model_dump(mode="json")
        with Process(EXPORTER, job, self._timeout) as process:
            process.wait_for("result")
