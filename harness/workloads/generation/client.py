"""Generation in a worker: the loop times a backend whose one run is a whole request."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from time import perf_counter_ns
from typing import Any

from harness.protocol.backend import Backend, Device, ReadBack
from harness.protocol.failures import CellError
from harness.protocol.job import FORCED, SILENT_FRAMES
from harness.protocol.tensors import Array, Inputs
from harness.worker.driver import Driver, Measurement
from harness.workloads.generation.greedy import NO_TOKEN, generate


class Generator(Backend):
    """It wraps a runtime's backend, and leaves to that all but the request itself."""

    def __init__(self, runtime: Backend) -> None:
        super().__init__(runtime.job)
        assert runtime.job.model.generation
        self._runtime, self.plan = runtime, asdict(runtime.job.model.generation)
        self.requests: list[tuple[int, Array]] = []  # the time to the first token, and the tokens

    def version(self) -> str:  # type: ignore[override]
        return self._runtime.version()

    @classmethod
    def try_kernel(cls, kind: str, device: Device) -> None:
        raise NotImplementedError("a probe asks the runtime's own backend")

    def load(self) -> None:
        self._runtime.load()

    def prepare(self) -> None:
        self.decoder = self._runtime.prepare_decoder(self.job.groups[0][0]["shape"][0])
        self.combined = (*self._runtime.combined, "io")

    def set_inputs(self, inputs: Inputs) -> None:
        self._prompt, self._forced = next(iter(inputs.values())), inputs.get(FORCED)

    def execute(self) -> None:
        marks = [perf_counter_ns()]
        self._result = generate(
            self.decoder, self.plan, self._prompt, self._forced,
            after_first=lambda: marks.append(perf_counter_ns()),
        )  # fmt: skip
        self.requests.append((marks[1] - marks[0], self._result[0]))

    def get_outputs(self) -> Any:
        return self._result

    def named(self, outputs: Any) -> list[tuple[str, Array]]:
        """Logits count only relative to each other, and their common offset would hide an error."""
        tokens, logits = outputs
        return [("tokens", tokens), ("logits", logits - logits.mean(axis=2, keepdims=True))]

    def read_back(self) -> ReadBack:
        return self._runtime.read_back()

    def device_memory(self) -> int | None:
        return self._runtime.device_memory()

    def thread_context(self) -> AbstractContextManager[object]:
        return self._runtime.thread_context()

    def explain(self, error: Exception) -> CellError | None:
        return self._runtime.explain(error)


class GenerationDriver(Driver):
    backend: Generator

    @staticmethod
    def adapt(backend: Backend) -> Backend:
        return Generator(backend)

    def run(self, amount: int, warmup_ns: int) -> None:
        self.first.run(amount, warmup_ns)

    def measurement(self) -> Measurement:
        backend, plan = self.backend, self.backend.plan
        made = [tokens != NO_TOKEN for _, tokens in backend.requests]
        facts = {
            "first_token_ns": [first for first, _ in backend.requests],
            "steps": [int(each.any(axis=0).sum()) for each in made],
            "tokens": [int(each.sum()) for each in made],
            "route": backend.decoder.route,
        }
        if plan["frame_seconds"]:
            clips = [next(iter(group.values())) for group in self.groups]
            frames = [len(clip) * (clip.shape[2] - SILENT_FRAMES) for clip in clips]
            facts["audio_seconds"] = [count * plan["frame_seconds"] for count in frames]
        return Measurement(self.first.total_ns, None, self.first, {"generated": facts})
