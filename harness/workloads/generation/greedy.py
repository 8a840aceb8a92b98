"""Greedy generation, the same for every runtime. A deployment script holds a copy of this code."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.protocol.engine import Decoder, Engine, OnToken, encoder_input

NO_TOKEN = -1  # after a sequence's end
USUAL_IN_FLIGHT = 16  # requests, where an engine batches continuously and no concurrency is given


def generate(
    model: Decoder | Engine,
    plan: Mapping[str, Any],
    inputs: Mapping[str, Any],
    on_token: OnToken = lambda row, token: None,
    forced: Any = None,
    on_logits: Callable[[Any], object] = lambda logits: None,
    has_enough: Callable[[], bool] = lambda: False,
) -> Any:
    """Return the chosen tokens.

    A decoder is fed the `forced` tokens in place of the chosen ones, and shows each step's logits.
    An engine can do neither.
    """
    prompt = next(iter(inputs.values()))
    tokens, counts = np.full((len(prompt), plan["new_tokens"]), NO_TOKEN), [0] * len(prompt)
    length = len(plan["prefix"]) or prompt.shape[1]
    steps = int(min(plan["new_tokens"], (plan["context"] or np.inf) - length))

    def keep(row: int, token: int) -> bool:
        on_token(row, token)
        tokens[row, counts[row]] = token
        counts[row] += 1
        return has_enough()

    if isinstance(model, Engine):
        model.generate({**plan, "new_tokens": steps}, inputs, keep)
        return tokens
    pending, live = _begin(model, plan, prompt, length + steps), np.ones(len(prompt), bool)
    for number in range(steps):
        on_logits(logits := model.step(pending))
        chosen = choose(logits, plan, number)
        for row in live.nonzero()[0].tolist():
            keep(row, int(chosen[row]))
        fed = chosen if forced is None else forced[:, number].clip(0)
        if has_enough() or (
            plan["stop"] and not (live := live & ~np.isin(fed, plan["stop"])).any()
        ):
            break
        pending = fed[:, None]
    return tokens


def choose(logits: Any, plan: Mapping[str, Any], step: int) -> Any:
    """Return each row's likeliest token among those that the model may make at this step."""
    if banned := plan["banned"] + ([] if step else plan["banned_first"]):
        logits = logits.copy()
        logits[:, banned] = -np.inf
    return logits.argmax(axis=1)


def _begin(decoder: Decoder, plan: Mapping[str, Any], prompt: Any, length: int) -> Any:
    """Start the decoder, and return the tokens to feed first."""
    if not plan["prefix"]:
        decoder.start(len(prompt), None, length)
        return prompt
    decoder.start(len(prompt), encoder_input(plan, prompt), length)
    pending: list[Any] = []
    for allowed in map(np.array, plan["prefix"]):
        if len(allowed) == 1:
            pending.append(allowed.repeat(len(prompt)))
        else:  # the model chooses, as Whisper does the language
            pending = [allowed[decoder.step(np.stack(pending, 1))[:, allowed].argmax(axis=1)]]
    return np.stack(pending, 1)
