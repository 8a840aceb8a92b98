"""Define the single stream: `runs` requests, one at a time. The last `average_last` count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.protocol.load import LONG_WARMUP_NS, Load, Method, TrialState, Turn

# After a pause, caches are cold and threads asleep, which costs the next run up to about 4 ms.
WARMUP_NS = 20_000_000
_NO_WARMUP_ABOVE_NS = 200_000_000  # a longer turn hardly notices a cold start
_MOST_TURNS = 100  # with more runs than this, a turn holds several
_TURNS_ALONE = 4  # just enough to see whether memory grows


@dataclass(frozen=True)
class SingleStream(Load):
    name = "single_stream"
    driver = "harness.worker.loop:Driver"
    calling = "harness.loads.single_stream.calling:take_turn"
    metric = "latency"
    interleaves = True
    under_load = False

    @classmethod
    def of(cls, target: Any) -> Load:
        return cls()

    def turns(self, method: Method, trial: TrialState) -> Iterator[Turn]:
        """Spread the runs after the first evenly over turns."""
        left = total = method.runs - 1
        most_turns = _MOST_TURNS if trial.interleaved else _TURNS_ALONE
        while left:
            # Where a warm-up costs a whole run, a turn has two runs, to halve that cost.
            shares_warmup = WARMUP_NS <= trial.shortest_cycle_ns < _NO_WARMUP_ABOVE_NS
            size = max(math.ceil(total / most_turns), 2 if shares_warmup else 1)
            left -= (runs := left % size or size)
            yield Turn(runs, warmup_ns(trial, runs, measured=left < method.average_last))

    def runs(self, method: Method) -> int:
        return method.runs

    def measured(self, method: Method) -> slice:
        return slice(-method.average_last, None)


def warmup_ns(trial: TrialState, runs: int, measured: bool = True) -> int:
    """Return the warm-up time before a turn. An uncounted turn gets one only if it is cheap."""
    if not trial.warms_up:
        return 0
    if not trial.on_cpu and not trial.turns_taken:
        return LONG_WARMUP_NS
    limit = _NO_WARMUP_ABOVE_NS / runs if measured else WARMUP_NS
    return WARMUP_NS if trial.cycle_ns < limit else 0


LOAD = SingleStream
