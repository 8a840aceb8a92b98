"""What every runtime must offer. A backend never reads a clock."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from harness.protocol.failures import RefusalError, is_out_of_memory
from harness.protocol.job import Job
from harness.worker.tensors import Array, Inputs


@dataclass(frozen=True)
class Device:
    index: int | None = None
    name: str | None = None
    has_fp32: bool = True
    options: list[str] | None = None  # the option names that it takes, where the runtime tells


@dataclass(frozen=True)
class Actual:
    """What the runtime says that it used. None where it will not say."""

    device: str
    precision: str | None
    threads: int | None = None
    device_name: str | None = None
    default_precision: str | None = None  # what the runtime would have chosen by itself
    cpu_operators: dict[str, int] = field(default_factory=dict)  # left behind by an accelerator


class Backend(ABC):
    # Steps that the runtime does inside another call: "prepare" in load, "io" in execute.
    combined: tuple[str, ...] = ()

    def __init__(self, job: Job) -> None:
        """Import whatever the model needs, so that it counts as import time and baseline memory."""
        self.job = job

    @staticmethod
    @abstractmethod
    def version() -> str: ...

    @classmethod
    @abstractmethod
    def devices(cls, kind: str) -> list[Device]:
        """The devices of one kind, such as "cuda". Raises UnavailableError when there is none."""

    @classmethod
    @abstractmethod
    def try_kernel(cls, job: Job) -> None:
        """Compute something on the job's device: one that is listed may still not work."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def set_inputs(self, inputs: Inputs) -> None:
        """Return only when the inputs are on the device."""

    @abstractmethod
    def execute(self) -> None:
        """Return only when the device has finished."""

    @abstractmethod
    def get_outputs(self) -> Any:
        """Bring the outputs to host memory, in the runtime's own containers."""

    def release_outputs(self) -> None:
        """Let go of the last run's outputs, so that the next can use their memory. Never timed."""
        self._result: Any = None

    @abstractmethod
    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        """Flatten what `get_outputs` gave. Never timed."""

    @abstractmethod
    def actual(self) -> Actual: ...

    def device_memory(self) -> int | None:
        return None

    def client(self) -> "Backend":
        """A backend that shares this prepared model and can run beside it, on another thread."""
        return copy.copy(self)

    def thread_context(self) -> AbstractContextManager[object]:
        """Entered once by every thread that runs the model."""
        return nullcontext()

    def explain(self, error: Exception) -> RefusalError | None:
        """Recognise one of the runtime's own errors."""
        return None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RefusalError:
            raise
        except Exception as error:
            refusal = None if is_out_of_memory(error) else self.explain(error)
            if refusal is None:
                raise
            raise refusal from error
