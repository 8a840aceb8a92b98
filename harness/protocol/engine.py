"""Define the two ways in which a runtime generates. A deployment holds a copy of this code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

# It takes the row of a prompt and its new token. If it returns True, no more tokens are needed.
OnToken = Callable[[int, int], object]
WAVEFORM = "waveform"  # an input: the sound itself, for an engine that computes its own features


class Decoder(Protocol):
    """Wraps a model and its key-value cache, which harness steps in a loop of its own."""

    route: str  # what runs, in words

    def client(self) -> "Decoder":
        """Return a decoder that shares this model and has a cache of its own."""

    def start(self, batch: int, source: Any, length: int) -> None:
        """Empty the cache, for sequences of up to `length` tokens. `source` is for an encoder."""

    def step(self, tokens: Any) -> Any:
        """Add these tokens to each sequence, and return the float32 logits of the next one."""


class Engine(ABC):
    """Wraps a model in a runtime that runs the loop of a generation by itself.

    `plan` has the fields of a GenerationPlan. The first of the `inputs` is the batch of prompts.
    """

    route: str  # what runs, in words
    streams = True  # it reports each token when that is made, and not all of them at the end
    batches_continuously = False  # a request joins those that are running

    def client(self) -> "Engine":
        """Return an engine that shares this model, and can be called from another thread."""
        return self

    @abstractmethod
    def generate(
        self, plan: Mapping[str, Any], inputs: Mapping[str, Any], on_token: OnToken
    ) -> None:
        """Generate greedily with an empty cache, and report each token.

        A text ends only after `new_tokens`, or with a token of `stop`, which is reported too.
        """

    @abstractmethod
    def logits(self, plan: Mapping[str, Any], inputs: Mapping[str, Any], tokens: Any) -> Any:
        """Feed these new tokens, and return the logits that precede each. This is never timed."""


def encoder_input(plan: Mapping[str, Any], prompt: Any) -> Any:
    """Return a prompt as the encoder takes it. A clip ends in silence, which fills the window."""
    if not plan["frames"]:
        return prompt
    return prompt.take(range(plan["frames"]), axis=2, mode="clip")
