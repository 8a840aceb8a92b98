"""Answer a prompt or a clip in a deployment, with the loop that was measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from harness.protocol.engine import Decoder, Engine
from harness.protocol.tensors import Inputs
from harness.shipped.answerer import Answerer, Sample
from harness.worker.sketches import SKETCHED_TOKENS, Sketch, sketch
from harness.workloads.generation.greedy import generate

_MOST_TOKENS = 1024  # of an answer that does not end by itself
_LONGEST_WORD = 24


class Completion(NamedTuple):
    text: Any  # or its tokens, where the model has no tokenizer
    tokens: int
    has_ended: bool  # by itself


@dataclass
class Generator(Answerer):
    decoders: Callable[[int], Decoder | Engine]  # by batch size
    plan: Mapping[str, Any]
    medium: Any
    preprocess: Any  # None where the model has no tokenizer, and takes and gives token numbers
    tokenizer: Any
    value_count: int | None = 1

    def __post_init__(self) -> None:
        self.decoder = self.decoders(1).client()

    def for_another_thread(self) -> "Generator":
        return replace(self)

    def __call__(self, *sample: Any) -> tuple[Any, dict[str, Any]]:
        return self.complete(*sample), {}

    def complete(
        self,
        sample: Any,
        max_new_tokens: int | None = None,
        on_text: Callable[[Any], object] | None = None,
    ) -> Any:
        """Return the answer. `on_text` is called with the text so far, after each token."""
        report = on_text and (lambda text: on_text(_stripped(text)))
        return _stripped(self.generate(self.inputs_of(sample), max_new_tokens, report).text)

    def generate(
        self,
        inputs: Inputs,
        max_new_tokens: int | None,
        on_text: Callable[[Any], object] | None,
        has_enough: Callable[[], bool] = lambda: False,
        ignores_end: bool = False,
    ) -> Completion:
        prompt, tokens = next(iter(inputs.values())), list[int]()
        room = np.inf if self.plan["prefix"] else self.plan["context"] or np.inf
        if not 0 < prompt.size < room:
            raise ValueError(f"the prompt has {prompt.size} tokens, and must have 1 to {room - 1}")

        def text() -> Any:
            return self.tokenizer.decode(tokens) if self.tokenizer else tokens

        def keep(row: int, token: int) -> None:
            tokens.append(token)
            if on_text:
                on_text(text())

        most = (
            max(_MOST_TOKENS, self.plan["new_tokens"]) if max_new_tokens is None else max_new_tokens
        )
        stop = [] if ignores_end else self.plan["end"]
        plan = {**self.plan, "stop": stop, "new_tokens": min(most, self.plan["context"] or most)}
        generate(self.decoder, plan, inputs, keep, has_enough=has_enough)
        return Completion(text(), len(tokens), any(token in stop for token in tokens[-1:]))

    def inputs_of(self, sample: Any) -> Inputs:
        if self.preprocess is None:
            return {"input_ids": np.array([sample.split()], np.int64)}
        made = self.preprocess(*self.medium.decode(sample))
        if "input_features" in made:
            return {"input_features": made["input_features"], "waveform": made["waveform"][None]}
        return {"input_ids": np.array([made["input_ids"]], np.int64)}

    def batches_of(self, sample: Sample, size: int) -> list[Inputs]:
        return [{name: array.repeat(size, 0) for name, array in self.inputs_of(*sample).items()}]

    def sketch(self, inputs: Inputs) -> Sketch:
        plan = {**self.plan, "new_tokens": min(self.plan["new_tokens"], SKETCHED_TOKENS)}
        decoder = self.decoders(len(next(iter(inputs.values())))).client()
        return sketch([generate(decoder, plan, inputs)])

    def from_arguments(self, arguments: list[str]) -> Sample:
        return self.counted(tuple(arguments)) if self.plan["frames"] else (" ".join(arguments),)

    def show(self, sample: Sample) -> None:
        shown = ""

        def stream(text: str) -> None:
            """Print all but the last word, which a later token may still change."""
            nonlocal shown
            text = text.rstrip("\ufffd")  # the bytes of a character may take several tokens
            settled = text[: max(text.rfind(" "), text.rfind("\n"), len(text) - _LONGEST_WORD, 0)]
            if settled.startswith(shown):
                print(settled[len(shown) :], end="", flush=True)
                shown = settled

        text = str(self.complete(sample[0], on_text=stream if self.tokenizer else None))
        print(text[len(shown) :] if text.startswith(shown) else f"\n{text}")


def _stripped(text: Any) -> Any:
    return text.strip() if isinstance(text, str) else text
