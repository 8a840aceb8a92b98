"""A generation in a worker. Its parts are the time to its first token, and its counts of tokens."""

from collections.abc import Mapping
from dataclasses import asdict
from time import perf_counter_ns
from typing import Any

import numpy as np

from harness.protocol.backend import Backend
from harness.protocol.engine import Decoder, Engine
from harness.protocol.failures import CellError, UnsupportedError
from harness.protocol.job import FORCED, SILENT_FRAMES
from harness.protocol.tensors import Array, Inputs
from harness.tasks.text_generation import within_text
from harness.worker.loop import Client, Outputs
from harness.worker.sketches import SKETCHED_TOKENS, Sketch, sketch
from harness.workloads.generation.greedy import NO_TOKEN, USUAL_IN_FLIGHT, choose, generate
from harness.workloads.generation.limits import within_limits

_SAMPLED_LOGITS = 512  # of each step, for checking
_IMPLAUSIBLE = 3  # a logit so far below the highest makes a token 20 times less likely


class GenerationClient(Client):
    parts = 3
    _model: Decoder | Engine

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        assert backend.job.model.generation
        self._plan = asdict(backend.job.model.generation)

    def prepare(self) -> None:
        self._model = self.backend.prepare_decoder(self.backend.job.groups[0][0]["shape"][0])
        self.backend.combined = (*self.backend.combined, "io")
        if self.backend.job.scenario.get("max_tpot") and not self._streams:
            raise UnsupportedError(
                "it gives all its tokens at the end, so `max_tpot` cannot be judged"
            )
        if isinstance(self._model, Engine) and self._model.batches_continuously:
            self.usual_concurrency = USUAL_IN_FLIGHT

    @property
    def _streams(self) -> bool:
        return not isinstance(self._model, Engine) or self._model.streams

    def another(self) -> Client:
        other = GenerationClient(self.backend)
        other._model = self._model.client()
        return other

    def request(self, inputs: Inputs) -> tuple[int, ...]:
        plan, forced, first_tokens = self._plan, inputs.get(FORCED), dict[int, int]()
        self._inputs, self._samples = inputs, list[Array]()
        follows_own_tokens = isinstance(self._model, Engine) and forced is not None
        if follows_own_tokens:  # it does the same work by making as many as the reference did
            plan = plan | {"new_tokens": _steps(inputs[FORCED]), "stop": []}
        started = perf_counter_ns()
        self._tokens = generate(
            self._model,
            plan,
            inputs,
            lambda row, token: first_tokens.setdefault(row, perf_counter_ns()),
            forced,
            lambda logits: self._samples.append(_sample(logits)),
        )
        ended = perf_counter_ns()
        if follows_own_tokens and (self._tokens == NO_TOKEN).any():
            made, wanted = (self._tokens != NO_TOKEN).sum(axis=1).min(), plan["new_tokens"]
            raise UnsupportedError(f"it stops after {made} new tokens, and a request has {wanted}")
        counted = inputs[FORCED] if follows_own_tokens else self._tokens
        first = max(first_tokens.values())  # an engine may read a batch's prompts one by one
        return started, ended, first - started, _steps(counted), int((counted >= 0).sum())

    def last_outputs(self) -> Outputs:
        """Return the chosen tokens, and a sample of each step's logits."""
        if isinstance(self._model, Engine):
            tokens, logits = self._fed_to_engine(self._plan, self._inputs, self._tokens)
            self._check_own_tokens(tokens, logits)
            samples = _sample(logits)
        else:
            tokens, samples = self._tokens, np.stack(self._samples, axis=1)
        samples = np.pad(samples, [(0, 0), (0, tokens.shape[1] - samples.shape[1]), (0, 0)])
        # A speech engine may give nothing past the end of the text.
        ends = self._plan["end"] if self._plan["frames"] else []
        samples[~within_text(self._inputs.get(FORCED, tokens), ends)] = 0
        # Logits count only relative to each other, and their common offset would hide an error.
        return [("tokens", tokens), ("logits", samples - samples.mean(axis=2, keepdims=True))]

    def _fed_to_engine(
        self, plan: Mapping[str, Any], inputs: Inputs, own: Array
    ) -> tuple[Array, Array]:
        """Feed the reference's tokens, or else its own. Return its choices, and all logits."""
        assert isinstance(self._model, Engine)
        fed = inputs.get(FORCED, own)
        logits = self._model.logits(plan, inputs, fed[:, : _steps(fed)].clip(0))
        tokens = np.full(fed.shape, NO_TOKEN)
        for step in range(logits.shape[1]):
            tokens[:, step] = choose(logits[:, step], plan, step)
        return np.where(fed == NO_TOKEN, NO_TOKEN, tokens), logits

    def _check_own_tokens(self, chosen: Array, logits: Array) -> None:
        """Hold the timed loop to the checked pass, for as long as both have seen the same text."""
        if self._plan["frames"] and not self._plan["frame_seconds"]:
            return  # its sound is noise, and has nothing to do with its features
        fed = self._inputs.get(FORCED, self._tokens)
        for row, own in enumerate(self._tokens):
            for step, (token, expected) in enumerate(zip(own, fed[row], strict=False)):
                if expected in (NO_TOKEN, *self._plan["end"]):
                    break
                if logits[row, step, chosen[row, step]] - logits[row, step, token] > _IMPLAUSIBLE:
                    reason = f"its loop makes an unlikely token at step {step + 1}"
                    raise CellError(f"{reason}, so it does not run the model that was checked")
                if token != expected:
                    break

    def answer(self, inputs: Inputs, wanted: list[int] | None, **options: int) -> list[Array]:
        if options:
            return self._distributions(inputs, **options)
        if wanted == [0]:  # which spares an engine the pass that gives its logits
            return [generate(self._model, self._plan, inputs)]
        return super().answer(inputs, wanted)

    def sketch(self, inputs: Inputs) -> Sketch:
        plan = self._plan | {"new_tokens": min(self._plan["new_tokens"], SKETCHED_TOKENS)}
        return sketch([generate(self._model, plan, inputs)])

    def _distributions(self, inputs: Inputs, new_tokens: int, most_logits: int) -> list[Array]:
        """Return the chosen tokens, some evenly spaced steps, and all the logits of those steps."""
        plan = self._plan | {"new_tokens": new_tokens, "stop": self._plan["end"]}
        if isinstance(self._model, Engine):
            tokens, logits = self._fed_to_engine(plan, inputs, inputs[FORCED])
        else:
            seen: list[Array] = []
            forced = inputs.get(FORCED)
            tokens = generate(
                self._model, plan, inputs, forced=forced, on_logits=lambda x: seen.append(x.copy())
            )
            logits = np.stack(seen, axis=1)
        width = max(1, min(logits.shape[1], most_logits // logits.shape[2]))
        lengths = (tokens != NO_TOKEN).sum(axis=1, keepdims=True)
        steps = ((np.arange(width) + 0.5) * np.maximum(1, lengths / width)).astype(np.int64)
        kept = np.take_along_axis(logits, steps[:, :, None], axis=1)
        # With the highest at zero, half precision is finest where the probability is.
        kept = (kept - kept.max(axis=2, keepdims=True)).clip(-1e4).astype(np.float16)
        return [tokens, np.where(steps < lengths, steps, NO_TOKEN), kept]

    def name_parts(self, waits: Array, *parts: Array) -> dict[str, Array]:
        first_token, steps, tokens = parts
        return {"first_token_ns": waits + first_token, "steps": steps, "tokens": tokens}

    def within_limits(self, latencies: Array, parts: dict[str, Array]) -> Array:
        keys, first = self.backend.job.scenario, parts["first_token_ns"]
        limits = keys.get("max_ttft"), keys.get("max_tpot")
        return within_limits(latencies / 1e6, first / 1e6, parts["steps"], *limits)

    def facts(self, groups: list[Inputs]) -> dict[str, Any]:
        seconds = None
        if frame_seconds := self._plan["frame_seconds"]:
            clips = [next(iter(group.values())) for group in groups]
            seconds = [len(c) * (c.shape[2] - SILENT_FRAMES) * frame_seconds for c in clips]
        return {"route": self._model.route, "audio_seconds": seconds, "streamed": self._streams}


def _steps(tokens: Array) -> int:
    return int((tokens != NO_TOKEN).any(axis=0).sum())


def _sample(logits: Array) -> Array:
    return logits[..., :: 1 + logits.shape[-1] // _SAMPLED_LOGITS].astype(np.float32)
