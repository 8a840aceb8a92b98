"""Extra runs for close cells. They cost far less than a round, most of which is start-up."""

import math
from statistics import median

from harness.orchestrator.measuring.trial import RunningTrial
from harness.protocol.scenario import Turn
from harness.scenarios.single_stream.spec import warmup_ns

_CLOSE = 1.3  # to the fastest of the round
_EACH_NS = 1_200_000_000
_TURN_NS = 40_000_000  # long enough to outweigh a turn's warm-up, and short enough to cancel drift
_MOST_TURNS = 20


def extra_turns(trials: list[RunningTrial]) -> dict[RunningTrial, list[Turn]]:
    """The same number of runs for each, so that they cover the same stretch of time."""
    usual = {trial: median(trial.cycles_ns) for trial in trials if trial.room and trial.cycles_ns}
    fastest = max(1, min(usual.values(), default=0))
    close = [trial for trial, cycle in usual.items() if cycle <= fastest * _CLOSE]
    if len(close) < 2:
        return {}
    runs = min(max(2, math.ceil(_TURN_NS / fastest)), close[0].room // _MOST_TURNS)
    count = min(_MOST_TURNS, int(_EACH_NS / (runs * fastest)))
    return {trial: [Turn(runs, warmup_ns(trial, measured=True))] * count for trial in close}
