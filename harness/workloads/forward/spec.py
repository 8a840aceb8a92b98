"""A request is one forward pass of the model."""

from typing import Any

from harness.protocol.workload import Workload


class ForwardPass(Workload):
    name = "forward"
    parts = ("execute",)
    unused_settings = ("generation_runs",)

    def trial_fields(
        self, parts: dict[str, list[int]], result: dict[str, Any], shares: list[float] | None
    ) -> dict[str, Any]:
        return {"execute_ns": parts["execute"] or None}


WORKLOAD = ForwardPass()
