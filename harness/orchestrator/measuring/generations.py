"""Check a generation, which was fed the reference's tokens: free text diverges on one near tie."""

import numpy as np

from harness.orchestrator.work import Group
from harness.protocol.generation import NO_TOKEN
from harness.quality.outputs import OutputCheck
from harness.quality.records import Check
from harness.tensors import Tensor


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
    return logits.result(*limits).model_copy(update={"top1_agreement": agreement})
