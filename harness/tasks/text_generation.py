"""Text generation: a cell is fed the reference's tokens, and its distributions are compared."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.tasks.task import Array, Measures, Task, mean

_STORED_LOGITS = 2**27  # of all texts together, at two bytes each


class Steps(NamedTuple):
    """A prediction for one text."""

    tokens: Array  # the one chosen at each step, with -1 after the text's end
    positions: Array  # the steps whose logits are kept
    logits: Array  # of those steps, over the whole vocabulary


@dataclass
class TextGeneration(Task):
    name = "text_generation"
    label_kind = None
    is_teacher_forced = True  # since free text diverges on one near tie

    end: list[int] = field(default_factory=list)  # the tokens that end a text
    new_tokens: int = 128  # the most that are scored of each text

    def request_options(self, samples: int) -> dict[str, int]:
        return {"new_tokens": self.new_tokens, "most_logits": _STORED_LOGITS // samples}

    def decode(self, outputs: list[Array], context: Any) -> Any:
        tokens, positions, logits = outputs
        return tokens, positions[positions >= 0], logits[positions >= 0]

    def combine(self, decoded: list[Any]) -> Steps:
        return Steps(*decoded[0])

    @property
    def metric(self) -> str:
        return "perplexity_rise"

    def compare(self, prediction: Steps, label: Steps) -> Any:
        """Return a text's mean KL divergence, its tokens' mean surprisal, and its length."""
        # An engine may pad its vocabulary, with tokens that no model predicts.
        words = min(prediction.logits.shape[1], label.logits.shape[1])
        ours, theirs = (_log_softmax(side.logits[:, :words]) for side in (prediction, label))
        if not np.isfinite(ours).all():
            raise ValueError("its logits hold NaN")
        divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
        surprisal = -ours[np.arange(len(ours)), label.tokens[label.positions]].mean()
        return max(0, divergence), surprisal, self.length(label)

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        """A sample scores 1 less its KL divergence, of which the verdict takes the exponential."""
        divergences, surprisals, lengths = np.array(compared).T
        kl, surprisal = (mean(values, weights * lengths) for values in (divergences, surprisals))
        scores = {"perplexity_rise": math.expm1(kl), "kl": kl, "perplexity": math.exp(surprisal)}
        return Measures(scores, 1 - divergences, lengths)

    def agreement(self, prediction: Steps, expected: Steps) -> float:
        same = prediction.tokens == expected.tokens
        return float(np.mean(same[within_text(expected.tokens, self.end)]))

    def length(self, expected: Steps) -> float:
        return int(within_text(expected.tokens, self.end).sum())


def within_text(tokens: Any, end: list[int]) -> Any:
    """Mark the steps up to a text's end. A fixed number of new tokens may go on past it."""
    ends = np.isin(tokens, end)
    return (tokens >= 0) & (np.cumsum(ends, axis=-1) - ends == 0)


def _log_softmax(logits: Array) -> Array:
    """Compute in float64, since a sum of so many terms leaves a false divergence in float32."""
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
