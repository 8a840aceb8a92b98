"""Represent a validated matrix, with every axis expanded, and the cells that it stands for."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, model_validator

from harness.datamodel import DataModel
from harness.matrix.document import Document, Key
from harness.matrix.field_types import Listed, Text
from harness.matrix.models import ModelSpec
from harness.matrix.settings import Settings
from harness.matrix.targets import Target, device_name, parse_shorthand, runtime_name


def _respelt(respell: Any) -> AfterValidator:
    """Let a pattern use the other names that a target may: `pytorch`, `ov-cpu`."""

    def both(patterns: list[str]) -> list[str]:
        spellings = list(patterns)
        for pattern in patterns:
            try:
                spellings.append(respell(pattern))
            except ValueError:
                continue
        return list(dict.fromkeys(spellings))

    return AfterValidator(both)


def _target_name(text: str) -> str:
    return "-".join(parse_shorthand(text).values())


def matches(value: object, patterns: list[str]) -> bool:
    text = str(value).lower()
    return any(
        text == pattern.lower() or fnmatchcase(text, pattern.lower()) for pattern in patterns
    )


class Exclusion(DataModel):
    """A cell is left out when every key here matches it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Listed[Text] | None = None
    target: Annotated[Listed[Text], _respelt(_target_name)] | None = None
    runtime: Annotated[Listed[Text], _respelt(runtime_name)] | None = None
    device: Annotated[Listed[Text], _respelt(device_name)] | None = None
    batch_size: Listed[Text] | None = None

    @model_validator(mode="after")
    def _not_empty(self) -> "Exclusion":
        if not self.model_dump(exclude_none=True):
            raise ValueError("an empty rule would exclude everything")
        return self

    def covers(self, model: str, batch_size: int | None, target: Target) -> bool:
        facts = facts_of(model, batch_size, target)
        return all(
            any(matches(fact, patterns) for fact in facts[key])
            for key, patterns in self
            if patterns
        )


def facts_of(model: str, batch_size: int | None, target: Target) -> dict[str, list[object]]:
    """Return what each key of an exclusion is matched against."""
    return {
        "model": [model, model.partition("[")[0]],
        "target": [target.label, target.label.replace(target.device, target.kind, 1)],
        "runtime": [target.runtime],
        "device": [target.device, target.kind],
        "batch_size": [batch_size],
    }


@dataclass(frozen=True)
class Matrix:
    settings: Settings
    models: list[ModelSpec]
    targets: list[Target]
    batch_sizes: list[int] | None  # None where the matrix does not say
    exclude: list[Exclusion]
    document: Document
    folder: Path  # that its paths are relative to
    keys: dict[tuple[str, str], Key]  # where each ("models" or "targets", label) was written
    only: list[str] = field(default_factory=list)

    def batch_sizes_of(self, model: ModelSpec) -> list[int | None] | None:
        """List batch sizes: [None] if `data_shapes` varies the batch, None if none are given."""
        if model.data_shapes and {"batch", "batch_size"} & model.data_shapes[0].dims.keys():
            return [None]
        sizes = model.batch_sizes or self.batch_sizes
        return list(sizes) if sizes else None

    def is_excluded(self, model: str, batch_size: int | None, target: Target) -> bool:
        return any(rule.covers(model, batch_size, target) for rule in self.exclude)

    def why_skipped(self, model: str, batch_size: int | None, target: Target) -> str | None:
        if self.is_excluded(model, batch_size, target):
            return "excluded by the matrix"
        if self.only:
            facts = facts_of(model, batch_size, target)
            names = [*facts["model"], *facts["target"], f"{target.label}@{batch_size}"]
            names += [f"{model}/{target.label}", f"{model}/{target.label}@{batch_size}"]
            if not any(matches(name, self.only) for name in names):
                return "not selected by --only"
        return None

    def cells(self) -> list[tuple[ModelSpec, int | None, Target]]:
        """List the cells before probing, which may turn one GPU target into several."""
        return [
            (model, batch_size, target)
            for model in self.models
            for batch_size in self.batch_sizes_of(model) or [1]
            for target in self.targets
        ]

    def locate(self, section: str, label: str, key: Key, message: str) -> str:
        return self.document.locate([*self.keys[section, label], *key], message)
