"""A generation in a worker. Its parts are the time to its first token, and its counts of tokens."""

from dataclasses import asdict
from time import perf_counter_ns
from typing import Any

from harness.protocol.backend import Backend, Decoder
from harness.protocol.job import FORCED, SILENT_FRAMES
from harness.protocol.tensors import Array, Inputs
from harness.worker.loop import Client, Outputs
from harness.workloads.generation.greedy import NO_TOKEN, generate


class GenerationClient(Client):
    parts = 3
    _decoder: Decoder

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        assert backend.job.model.generation
        self._plan = asdict(backend.job.model.generation)

    def prepare(self) -> None:
        self._decoder = self.backend.prepare_decoder(self.backend.job.groups[0][0]["shape"][0])
        self.backend.combined = (*self.backend.combined, "io")

    def another(self) -> Client:
        other = GenerationClient(self.backend)
        other._decoder = self._decoder.client()
        return other

    def request(self, inputs: Inputs) -> tuple[int, ...]:
        prompt, forced, times = next(iter(inputs.values())), inputs.get(FORCED), list[int]()
        started = perf_counter_ns()
        self._tokens, self._logits = generate(
            self._decoder, self._plan, prompt, forced, lambda _: times.append(perf_counter_ns())
        )
        ended = perf_counter_ns()
        made = self._tokens != NO_TOKEN
        return started, ended, times[0] - started, int(made.any(axis=0).sum()), int(made.sum())

    def last_outputs(self) -> Outputs:
        """Logits count only relative to each other, and their common offset would hide an error."""
        centred = self._logits - self._logits.mean(axis=2, keepdims=True)
        return [("tokens", self._tokens), ("logits", centred)]

    def name_parts(self, waits: Array, *parts: Array) -> dict[str, Array]:
        first_token, steps, tokens = parts
        return {"first_token_ns": waits + first_token, "steps": steps, "tokens": tokens}

    def facts(self, groups: list[Inputs]) -> dict[str, Any]:
        seconds = None
        if frame_seconds := self._plan["frame_seconds"]:
            clips = [next(iter(group.values())) for group in groups]
            seconds = [len(c) * (c.shape[2] - SILENT_FRAMES) * frame_seconds for c in clips]
        return {"route": self._decoder.route, "audio_seconds": seconds}
