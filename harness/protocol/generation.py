"""What a generation asks of a runtime, and how a model is to generate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from harness.protocol.failures import InvalidError
from harness.protocol.tensors import Array

FORCED = "reference_tokens"  # an input: the tokens to feed in place of the model's own
NO_TOKEN = -1  # after a sequence's end
SILENT_FRAMES = 3  # that follow a clip in its features


class Decoder(Protocol):
    """A model with its key-value cache, which stays on the device from one step to the next."""

    route: str  # what runs, in words

    def start(self, batch: int, source: Array | None) -> None:
        """Empty the cache. `source` is the input of the encoder, if the model has one."""

    def step(self, tokens: Array) -> Array:
        """Add these tokens to each sequence, and return the float32 logits of the next one."""


@dataclass(frozen=True)
class GenerationPlan:
    new_tokens: int  # the most
    context: int | None  # the longest sequence that the decoder takes
    end: list[int]  # the tokens that end a text
    stop: list[int]  # the same, unless exactly `new_tokens` are to be made
    banned: list[int] = field(default_factory=list)
    banned_first: list[int] = field(default_factory=list)
    # With an encoder: the tokens that are allowed at each of the decoder's first positions.
    prefix: list[list[int]] = field(default_factory=list)
    frames: int | None = None  # that an encoder of sound takes
    frame_seconds: float | None = None  # where its inputs are real clips

    def check_prompt(self, tokens: int, *key: str) -> None:
        """A text that may end by itself needs room for only one new token."""
        new = 0 if self.prefix else 1 if self.stop else self.new_tokens
        if not tokens:
            raise InvalidError("the prompt has no tokens", *key)
        if self.context and tokens + new > self.context:
            problem = f"a prompt of {tokens:,} tokens" + (f", with {new:,} new," if new else "")
            raise InvalidError(f"{problem} is past the context length of {self.context:,}", *key)


def encoder_of(decoder: Path) -> Path:
    """Where a model's encoder lies, if it has one."""
    return decoder.parent / "encoder" / decoder.name
