"""Send real samples to our own server's `/predict`."""

import json
import math
from itertools import accumulate, pairwise
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from harness.protocol.failures import CellError, UnsupportedError
from harness.protocol.job import Job
from harness.shipped.check import is_alike, outline
from harness.worker.caller import Call, Caller, server_timing

_MOST_KEPT = 8  # distinct answers to one sample, which differ by their batches


class PredictCaller(Caller):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        samples = json.loads(Path(job.settings["requests"]).read_bytes())
        self._bodies = [json.dumps({"input": sample["input"]}).encode() for sample in samples]
        sizes = [sum(math.prod(tensor["shape"]) for tensor in group) for group in job.groups]
        self.requests = _by_group([s["size"] for s in samples], sizes, job.scenario["weights"])
        self._checked = json.loads(Path(job.settings["check"]).read_bytes())
        self._answers: dict[int, set[bytes]] = {
            n: set() for n in range(len(self._checked["samples"]))
        }

    async def begin(self) -> None:
        if self.job.settings["max_batch"] == 1:
            return
        async with self.response(f"{self.url}/predict", self._bodies[0]) as response:
            if response.headers["X-Batching"] == "off":
                reason = (
                    "its batch is fixed, or its outputs depend on the batch, as dynamic int8's do"
                )
                raise UnsupportedError(
                    f"{reason}, so it is served unbatched", "leave out `max_batch`"
                )

    async def send(self, request: int, call: Call) -> None:
        async with self.response(f"{self.url}/predict", self._bodies[request]) as response:
            answer = await response.read()
            call.ended, call.reported = perf_counter_ns(), server_timing(response)
        if request in self._answers and len(self._answers[request]) < _MOST_KEPT:
            self._answers[request].add(answer)

    async def judge(self) -> dict[str, Any]:
        """Hold the answers that were timed to those that `run.py` gave for the same samples."""
        for number, entry in enumerate(self._checked["samples"]):
            if not self._answers[number] and (call := await self._call_with(number)).failure:
                raise CellError(f"a request failed: {call.failure}")
            for body in self._answers[number] if "answer" in entry else ():
                answer = outline(json.loads(body)["answer"])
                if not is_alike(answer, entry["answer"], self._checked["tolerance"]):
                    return {"mismatch": f"its server answers sample {number + 1} unlike run.py"}
        return {}

    async def _call_with(self, number: int) -> Call:
        self.requests = [[number]]
        return await self.call(0)


def _by_group(sizes: list[int], group_sizes: list[int], weights: list[float]) -> list[list[int]]:
    """Share the samples among the timed shapes, by size and in proportion to the weights."""
    samples = sorted(range(len(sizes)), key=sizes.__getitem__)
    groups = sorted(range(len(weights)), key=group_sizes.__getitem__)
    shares = accumulate((weights[group] / sum(weights) for group in groups), initial=0)
    bounds = [round(share * len(samples)) for share in shares]
    by_group = {
        group: sorted(samples[min(low, len(samples) - 1) : max(high, low + 1)])
        for group, (low, high) in zip(groups, pairwise(bounds), strict=True)
    }
    if len(sizes) == len(weights):  # the timed inputs themselves
        by_group = {group: [sample] for group, sample in zip(groups, samples, strict=True)}
    return [by_group[group] for group in range(len(weights))]
