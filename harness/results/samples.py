"""From a trial's samples to its figure."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.matrix.settings import Settings
from harness.protocol.scenario import Scenario
from harness.results.records import GroupInfo, Trial

Floats = NDArray[np.float64]
ONE_GROUP = (GroupInfo(dims={}),)


@dataclass(frozen=True)
class MeasuredRuns:
    """The runs of one trial that count, in milliseconds: a row a cycle and a column a group."""

    trial: Trial
    total: Floats
    execute: Floats | None
    shares: Floats  # of the traffic, by group

    @classmethod
    def of(
        cls, trial: Trial, groups: Sequence[GroupInfo], settings: Settings, scenario: Scenario
    ) -> "MeasuredRuns":
        groups = groups if groups and not scenario.mixes_shapes else ONE_GROUP

        def keep(samples_ns: list[int]) -> Floats:
            cycles = len(samples_ns) // len(groups)
            table = np.array(samples_ns[: cycles * len(groups)], float).reshape(cycles, len(groups))
            table /= 1e6
            return table[scenario.measured(settings)]

        weights = np.array([group.weight for group in groups])
        execute = keep(trial.execute_ns) if trial.execute_ns else None
        return cls(trial, keep(trial.samples_ns), execute, weights / weights.sum())

    @property
    def cycles_ms(self) -> Floats:
        cycles: Floats = self.total @ self.shares
        return cycles

    @property
    def mean_ms(self) -> float:
        # A run may be shorter than a tick of the clock, and zero has no logarithm.
        return max(float(self.cycles_ms.mean()), 1e-6)

    @property
    def extended_ms(self) -> float | None:
        """The mean with the extra runs, which serves comparisons only."""
        if not self.trial.extra_ns:
            return None
        extra = np.reshape(self.trial.extra_ns, (-1, len(self.shares))) / 1e6 @ self.shares
        return max(float(np.concatenate([self.cycles_ms, extra]).mean()), 1e-6)

    @property
    def execute_ms(self) -> float | None:
        return None if self.execute is None else float((self.execute @ self.shares).mean())
