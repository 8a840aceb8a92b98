"""A scenario's side inside a worker."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.tensors import Inputs
from harness.worker.loop import Loop


@dataclass(frozen=True)
class Measurement:
    """What a trial's turns gave."""

    total_ns: "array[int]"  # with G shapes, sample i belongs to shape i % G
    execute_ns: "array[int] | None"  # the part of each that is not I/O
    last_loop: Loop  # whose outputs are checked
    facts: dict[str, Any] = field(default_factory=dict)  # fields of the journal's Trial


class Driver(ABC):
    """Carries out `run` commands. It times inferences only through a Loop."""

    def __init__(self, backend: Backend, groups: list[Inputs], first: Loop) -> None:
        self.backend, self.groups = backend, groups
        self.first = first  # the loop that made the first run

    @staticmethod
    def adapt(backend: Backend) -> Backend:
        """What the loop runs, where a request is more than one run of the model."""
        return backend

    @abstractmethod
    def run(self, amount: int, warmup_ns: int) -> None:
        """Take one turn."""

    @abstractmethod
    def measurement(self) -> Measurement: ...
