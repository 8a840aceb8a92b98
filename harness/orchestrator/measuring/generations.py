"""Check a generation by feeding it the reference's tokens: free text diverges on one near tie."""

from dataclasses import dataclass

import numpy as np

from harness.checking.check import OutputCheck
from harness.orchestrator.work import Group, infer
from harness.protocol.generation import FORCED
from harness.protocol.tensors import Array
from harness.results.records import Check
from harness.scenarios.generation.greedy import NO_TOKEN
from harness.system.processes.process import Process
from harness.tasks import Tensor
from harness.worker import tensors


@dataclass(frozen=True)
class ForcedRuns:
    """What one cell gives at each step of the reference's texts. Its trials share this."""

    logits: OutputCheck
    chosen: list[Array]  # by group
    expected: list[Array]

    @classmethod
    def of(cls, process: Process, groups: list[Group]) -> "ForcedRuns":
        runs = cls(OutputCheck(), [], [_read(group.reference[0]) for group in groups])
        for group in groups:
            forced = group.reference[0].model_copy(update={"name": FORCED})
            chosen, logits = infer(process, [*group.inputs, forced])
            runs.logits.add([logits], group.reference[1:])
            runs.chosen.append(_read(chosen))
        return runs

    def check(self, timed: list[list[Tensor]], limits: tuple[float, bool]) -> Check:
        """The timed texts must be the reference's, up to the first step that disagreed."""
        chosen, expected, free = map(
            np.concatenate, (self.chosen, self.expected, [_read(group[0]) for group in timed])
        )
        steps, agreed = expected != NO_TOKEN, chosen == expected
        check = self.logits.verdict(*limits)
        # Off the CPU, two runs in a lower precision may decide a near tie differently.
        strayed = limits[1] and (free != expected)[agreed.cumprod(axis=1, dtype=bool)].any()
        fault = "its timed text is not the one that its logits give" if strayed else None
        return check.model_copy(
            update={
                "top1_agreement": float(agreed[steps].mean()),
                "length": float((free != NO_TOKEN).sum() / steps.sum()),
                "mismatch": check.mismatch or fault,
            }
        )


def _read(tensor: Tensor) -> Array:
    return tensors.read(tensor.model_dump())
