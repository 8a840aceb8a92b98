"""Check a generation, which was fed the reference's tokens: free text diverges on one near tie."""

import numpy as np

from harness.checking.check import OutputCheck
from harness.orchestrator.work import Group
from harness.results.records import Check
from harness.scenarios.generation.greedy import NO_TOKEN
from harness.tasks import Tensor
from harness.worker import tensors


def check_generation(
    groups: list[Group], timed: list[list[Tensor]], limits: tuple[float, bool]
) -> Check:
    """The error is that of the logits, and the agreement that of the tokens which they choose."""
    logits, agreed = OutputCheck(), []
    for group, outputs in zip(groups, timed, strict=True):
        logits.add(outputs[1:], group.reference[1:])
        chosen, expected = (tensors.read(t[0].model_dump()) for t in (outputs, group.reference))
        agreed.append((chosen == expected)[expected != NO_TOKEN])
    agreement = float(np.concatenate(agreed).mean())
    return logits.verdict(*limits).model_copy(update={"top1_agreement": agreement})
