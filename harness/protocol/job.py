"""`job.json`: everything that a worker is told. docs/architecture.md describes the fields."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    folder: Path
    task: str
    runtime: str
    device: str = "cpu"
    index: int | None = None
    precision: str = "fp32"
    threads: int | None = None
    concurrency: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    mode: str = "full"
    runs: int = 1
    model: dict[str, Any] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    groups: list[list[dict[str, Any]]] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Job":
        return cls(folder, **json.loads((folder / "job.json").read_text(encoding="utf-8")))

    @property
    def inference_only(self) -> bool:
        return self.mode == "inference_only"

    def input_shapes(self) -> dict[str, list[int]]:
        """Each input's shape, with -1 on the axes that differ between groups."""
        return {
            versions[0]["name"]: [
                sizes[0] if len(set(sizes)) == 1 else -1
                for sizes in zip(*(tensor["shape"] for tensor in versions), strict=True)
            ]
            for versions in zip(*self.groups, strict=True)
        }
