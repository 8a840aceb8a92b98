"""Find a task by its name, and store its settings."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.datamodel import DataModel

if TYPE_CHECKING:  # a runtime's spec reaches this module, and must not import NumPy
    from harness.tasks.task import Task

_NOT_STORED = ("classes", "files", "corpus")


class TaskSpec(DataModel, frozen=True):
    """A task as data. Its module is named as it is."""

    name: str
    settings: dict[str, Any] = {}
    origin: str = ""  # where it was read from, in words
    stated: bool = False  # by the user or the model, and not inferred from labels or outputs

    @property
    def kind(self) -> "type[Task]":
        module = import_module(f"harness.tasks.{self.name}")
        kind: type[Task] = getattr(module, self.name.title().replace("_", ""))
        return kind

    def build(
        self, classes: list[str] | None = None, files: Mapping[str, Path] | None = None
    ) -> "Task":
        return self.kind(classes or [], files or {}, **self.settings)

    def with_settings_of(self, task: "Task") -> "TaskSpec":
        names = [field.name for field in fields(task) if field.name not in _NOT_STORED]
        return self.replace(settings={name: getattr(task, name) for name in names})
