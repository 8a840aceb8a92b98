"""Define what a runtime does inside a worker. A backend decides nothing and reads no clock."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.protocol.engine import Decoder, Engine
from harness.protocol.failures import CellError, UnsupportedError, is_out_of_memory
from harness.protocol.job import Job
from harness.protocol.tensors import Array, Inputs


@dataclass(frozen=True)
class Device:
    """Describes one device that a probe found. The CPU has neither index nor name."""

    index: int | None = None
    name: str | None = None
    precisions: list[str] | None = None  # those that it computes in, where the runtime tells
    options: list[str] | None = None  # the option names that it takes, where the runtime tells


def software_adapter(name: str) -> str:
    """Label a GPU that is emulated on the CPU, so that nobody takes its times for a GPU's."""
    return f"software adapter: {name.partition(' (')[0]}"


@dataclass(frozen=True)
class ReadBack:
    """Holds what the runtime says that it used, or None if unknown. Never echo the request."""

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    device_name: str | None = None
    default_precision: str | None = None  # what the runtime would have chosen by itself
    cpu_operators: dict[str, int] = field(default_factory=dict)  # left behind by an accelerator
    undelegated: dict[str, int] | None = None  # by type: the operators outside its delegate
    cache_precision: str | None = None  # of a generation's keys and values
    instruction_sets: list[str] | None = None  # that its CPU library was compiled for
    unused_instruction_sets: list[str] = field(default_factory=list)  # that this CPU has too


def encoder_of(decoder: Path) -> Path:
    """Return the path of a model's encoder, which exists only if the model has one."""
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
        """Return the runtime's version."""

    @classmethod
    def devices(cls, kind: str) -> list[Device]:
        """List the devices of one kind, such as "cuda". Raise UnavailableError if there is none."""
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

    def prepare_decoder(self, batch: int) -> Decoder | Engine:
        """Compile a model that generates. It is called in place of `prepare`."""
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
        """Flatten the result of `get_outputs` into named arrays. This is never timed."""

    @abstractmethod
    def read_back(self) -> ReadBack:
        """Ask the runtime what it used."""

    def device_memory(self) -> int | None:
        """Return the bytes that the runtime holds on an accelerator."""
        return None

    def client(self) -> "Backend":
        """Return a backend that shares this prepared model and can run on another thread."""
        return copy.copy(self)

    def thread_context(self) -> AbstractContextManager[object]:
        """Return a context that every thread which runs the model enters once."""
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


class EngineBackend(Backend):
    """A backend that only generates, and so has none of the steps of a forward pass."""

    @abstractmethod
    def prepare_decoder(self, batch: int) -> Decoder | Engine: ...

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("this runtime only generates")

    prepare = set_inputs = execute = get_outputs = named = _refuse
