"""Generation: a request is a whole greedy loop, and its first token is timed too."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.protocol.scenario import Method, Scenario, TrialState, Turn


@dataclass(frozen=True)
class Generating(Scenario):
    generate: bool = True

    name = "generation"
    driver = "harness.scenarios.generation.driver:GenerationDriver"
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
