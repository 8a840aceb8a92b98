"""Define the closed loop: each of `concurrency` clients sends a request when its last returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from harness.protocol.load import (
    LONG_WARMUP_NS,
    Load,
    Method,
    TrialState,
    Turn,
)


@dataclass(frozen=True)
class ClosedLoop(Load):
    concurrency: int

    name = "closed_loop"
    driver = "harness.loads.closed_loop.driver:ClosedLoopDriver"
    calling = "harness.loads.closed_loop.calling:take_turn"
    metric = "throughput"
    interleaves = False
    under_load = True

    @classmethod
    def of(cls, target: Any) -> Load | None:
        return cls(target.concurrency) if target.concurrency else None

    @property
    def clients(self) -> int:
        return self.concurrency

    @property
    def suffix(self) -> str:
        return f"c{self.concurrency}"

    @property
    def qualifier(self) -> str:
        return f"concurrency {self.concurrency}"

    def explain(self, method: Method) -> str:
        return (
            f"In a closed loop, a trial serves requests for {method.duration:g} s instead, "
            "and all of them count."
        )

    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        yield Turn(round(method.duration * 1e9), LONG_WARMUP_NS)

    def seconds(self, method: Method) -> float:
        return method.duration

    def traffic(self, weights: Sequence[float]) -> Sequence[float]:
        """Return equal shares, since clients cycle through the shapes whatever their weights."""
        return [1] * len(weights)


LOAD = ClosedLoop
