"""What a runtime does inside a worker. A backend decides nothing, and never reads a clock."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from harness.protocol.failures import CellError, UnsupportedError, is_out_of_memory
from harness.protocol.job import Job
from harness.protocol.tensors import Array, Inputs


@dataclass(frozen=True)
class Device:
    """One device that a probe found. The CPU has neither index nor name."""

    index: int | None = None
    name: str | None = None
    precisions: list[str] | None = None  # those that it computes in, where the runtime tells
    options: list[str] | None = None  # the option names that it takes, where the runtime tells


def software_adapter(name: str) -> str:
    """The name of a CPU that imitates a GPU, so that nobody takes its times for a GPU's."""
    return f"software adapter: {name.partition(' (')[0]}"


@dataclass(frozen=True)
class ReadBack:
    """What the runtime says that it used. None where it will not say: never echo the request."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    device_name: str | None = None
    default_precision: str | None = None  # what the runtime would have chosen by itself
    cpu_operators: dict[str, int] = field(default_factory=dict)  # left behind by an accelerator
    undelegated: dict[str, int] | None = None  # by type: the operators outside its delegate
    cache_precision: str | None = None  # of a generation's keys and values


class Decoder(Protocol):
    """A model with its key-value cache, which stays on the device from one step to the next."""

    route: str  # what runs, in words

    def client(self) -> "Decoder":
        """Return a decoder that shares this model and has a cache of its own."""

    def start(self, batch: int, source: Array | None) -> None:
        """Empty the cache. `source` is the input of the encoder, if the model has one."""

    def step(self, tokens: Array) -> Array:
        """Add these tokens to each sequence, and return the float32 logits of the next one."""


def encoder_of(decoder: Path) -> Path:
    """Where a model's encoder lies, if it has one."""
    return decoder.parent / "encoder" / decoder.name


class Backend(ABC):
    """Applies `job.settings`, runs `job.model`, and reads back what ran."""

    # Steps that the runtime does inside another call: "prepare" in load, "io" in execute.
    combined: tuple[str, ...] = ()

    def __init__(self, job: Job) -> None:
        """Import whatever the model needs, so that it counts as import time and baseline memory."""
        self.job = job

    @staticmethod
    @abstractmethod
    def version() -> str:
        """The runtime's version."""

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        """The devices of one kind, such as "cuda". Raises UnavailableError when there is none."""
        return [Device()]

    @classmethod
    @abstractmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        """Compute something on the device: one that is listed may still not work."""

    @abstractmethod
    def load(self) -> None:
        """Read the model."""

    @abstractmethod
    def prepare(self) -> None:
        """Compile the model for the device."""

    def prepare_decoder(self, batch: int) -> Decoder:
        """In place of `prepare`, where the model generates."""
        raise UnsupportedError("this runtime does not generate")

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

    def reset_state(self) -> None:  # noqa: B027
        """Put back whatever a run of a stateful model changes. Never timed."""

    @abstractmethod
    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        """Flatten what `get_outputs` gave. Never timed."""

    @abstractmethod
    def read_back(self) -> ReadBack:
        """Ask the runtime what it used."""

    def device_memory(self) -> int | None:
        """The bytes that the runtime holds on an accelerator."""
        return None

    def client(self) -> "Backend":
        """A backend that shares this prepared model and can run beside it, on another thread."""
        return copy.copy(self)

    def thread_context(self) -> AbstractContextManager[object]:
        """Entered once by every thread that runs the model."""
        return nullcontext()

    def explain(self, error: Exception) -> CellError | None:
        """Recognise one of the runtime's own errors."""
        return None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Replace the errors that `explain` recognises."""
        try:
            yield
        except CellError:
            raise
        except Exception as error:
            refusal = None if is_out_of_memory(error) else self.explain(error)
            if refusal is None:
                raise
            raise refusal from error
