"""Generation: a request is a whole greedy loop, and its first token is timed too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.build.work import Group
from harness.protocol.job import NO_TOKEN
from harness.protocol.load import Method, Scenario, TrialState, Turn
from harness.quality.outputs import OutputCheck
from harness.quality.records import Check
from harness.tensors import Tensor


@dataclass(frozen=True)
class Generating(Scenario):
    generate: bool = True

    name = "generation"
    driver = "harness.workloads.generation.client:GenerationDriver"
    metric = "latency"
    interleaves = True
    under_load = False

    @classmethod
    def of(cls, target: Any) -> Scenario | None:
        return cls() if target.generate else None

    def explain(self, method: Method) -> str:
        return (
            f"In a generation, a trial makes {method.generation_runs} whole requests, of which "
            f"the last {_kept(method)} count. Every target is fed the reference's tokens."
        )

    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        """A request is many runs of the model, so it warms itself up."""
        return iter([Turn(1, 0)] * (method.generation_runs - 1))

    def runs(self, method: Method) -> int:
        return method.generation_runs

    def measured(self, method: Method) -> slice:
        return slice(-_kept(method), None)


def _kept(method: Method) -> int:
    if method.generation_runs == method.runs:
        return method.average_last
    return max(1, min(method.average_last, method.generation_runs - 1))


SCENARIO = Generating


def check_generation(
    groups: list[Group], timed: list[list[Tensor]], limits: tuple[float, bool, list[int]]
) -> Check:
    """The error is that of the logits, and the agreement that of the tokens which they choose."""
    logits, agreed = OutputCheck(), []
    for group, outputs in zip(groups, timed, strict=True):
        logits.add(outputs[1:], group.reference[1:])
        chosen, expected = (t[0].read() for t in (outputs, group.reference))
        agreed.append((chosen == expected)[expected != NO_TOKEN])
    agreement = float(np.concatenate(agreed).mean())
    return logits.result(*limits).replace(top1_agreement=agreement)
