"""The greedy loop, the same for every runtime. A deployment script holds a copy of this code."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

NO_TOKEN = -1  # after a sequence's end
_SAMPLED_LOGITS = 512  # of each step, for checking


def generate(
    decoder: Any,
    plan: Mapping[str, Any],
    prompt: Any,
    forced: Any = None,
    on_token: Callable[[Any], object] = lambda chosen: None,
) -> tuple[Any, Any]:
    """The chosen tokens, and a sample of each step's logits.

    With `forced`, those tokens are fed in place of the chosen ones.
    """
    pending, length = _begin(decoder, plan, prompt)
    batch, most = len(prompt), plan["new_tokens"]
    tokens, live = np.full((batch, most), NO_TOKEN), np.ones(batch, bool)
    for number in range(min(most, (plan["context"] or length + most) - length)):
        logits = decoder.step(pending)
        sample = logits[:, :: 1 + logits.shape[1] // _SAMPLED_LOGITS]
        if not number:
            samples = np.zeros((batch, most, sample.shape[1]), np.float32)
        samples[live, number] = sample[live]
        if banned := plan["banned"] + ([] if number else plan["banned_first"]):
            logits[:, banned] = -np.inf
        chosen = logits.argmax(axis=1)
        tokens[live, number] = chosen[live]
        on_token(chosen)
        fed = chosen if forced is None else forced[:, number].clip(0)
        if plan["stop"] and not (live := live & ~np.isin(fed, plan["stop"])).any():
            break
        pending = fed[:, None]
    return tokens, samples


def _begin(decoder: Any, plan: Mapping[str, Any], prompt: Any) -> tuple[Any, int]:
    """The tokens to feed first, and how long the sequence is with them."""
    if not plan["prefix"]:
        decoder.start(len(prompt), None)
        return prompt, prompt.shape[1]
    if plan["frames"]:  # a clip's features end in silence, which fills the encoder's window
        prompt = np.pad(prompt, [(0, 0), (0, 0), (0, plan["frames"] - prompt.shape[2])], "edge")
    decoder.start(len(prompt), prompt)
    pending: list[Any] = []
    for allowed in map(np.array, plan["prefix"]):
        if len(allowed) == 1:
            pending.append(allowed.repeat(len(prompt)))
        else:  # the model chooses, as Whisper does the language
            pending = [allowed[decoder.step(np.stack(pending, 1))[:, allowed].argmax(axis=1)]]
    return np.stack(pending, 1), len(plan["prefix"])
