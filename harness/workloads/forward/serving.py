"""Serve forward passes: `POST /predict`, with dynamic batching."""

import copy
import json
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request, Response
from litserve.loops.simple_loops import BatchedLoop
from litserve.utils import LitAPIStatus

from harness.shipped.answerer import as_json
from harness.shipped.check import CHECK_FILE
from harness.shipped.server import (
    Call,
    Routes,
    Settings,
    Worker,
    error_body,
    input_of,
    timing_header,
)
from harness.workloads.forward.batching import Batcher
from harness.workloads.forward.predictor import Encoded

Reply = tuple[str, int, dict[str, str]]  # its JSON, its status and its headers


class _PredictRoutes(Routes):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.add_endpoint("/predict", self.predict, ["POST"])

    async def predict(self, request: Request) -> Response:
        async with self.submitted(request) as (_, replies):
            await replies.event.wait()
        reply, status = replies.response
        if status == LitAPIStatus.ERROR:
            raise HTTPException(500, "the worker failed; the server's log says why")
        return Response(reply[0], reply[1], reply[2], "application/json")


class _WaitingLoop(BatchedLoop):  # type: ignore[misc]
    """Sleeps until a request comes, and counts the wait for others from its arrival.

    LitServe's own loop polls an idle queue, and its window opens whether or not a request is there.
    """

    def get_batch_requests(self, lit_api: Any, request_queue: Any, transport: Any) -> Any:
        queue_id, number, queued, call = request_queue.get()
        rest = copy.copy(lit_api)
        rest.max_batch_size -= 1
        rest.batch_timeout = max(0, queued + lit_api.batch_timeout - time.monotonic())
        others, _ = super().get_batch_requests(rest, request_queue, transport)
        return [(queue_id, number, call), *others], []


@dataclass
class _Preprocessed:
    call: Call
    encoded: Encoded
    seconds: float


class ModelWorker(Worker):
    def __init__(self, folder: Path, settings: Settings) -> None:
        batching = {
            "max_batch_size": settings.max_batch,
            "batch_timeout": settings.batch_wait_ms / 1e3,
        }
        super().__init__(folder, _PredictRoutes(settings), loop=_WaitingLoop(), **batching)

    def load(self, script: dict[str, Any]) -> None:
        if self.settings.max_batch > 1:
            script["expect_other_shapes"]()
        self._predictor = predictor = script["load_answerer"]()
        timed = script["read"]("inputs-0.npz")
        row = {n: timed[n][0] if predictor.has_batch_axis else timed[n] for n in predictor.axes}
        predictor.run([row])  # so that no caller pays for the first run
        tolerance = json.loads((self.folder / CHECK_FILE).read_bytes())["tolerance"]
        self._batcher = Batcher(predictor, self.settings.max_batch, row, tolerance)
        if self.settings.max_batch > (most := self._batcher.most):
            why = (
                "its batch is fixed" if predictor.fixed_batch else "its outputs depend on the batch"
            )
            print(f"a batch holds at most {most}, since {why}", file=sys.stderr)
        self.max_batch_size = most

    def decode_request(self, request: Call) -> _Preprocessed | Reply:
        started = time.monotonic()
        try:
            encoded = self._predictor.encode(*self._predictor.from_request(input_of(request)))
        except Exception as error:  # each format and library has its own ways to refuse
            return _refusal(error, 400)
        return _Preprocessed(request, encoded, time.monotonic() - started)

    def predict(self, batch: list[Any]) -> list[Reply]:
        replies = iter(self._answer([item for item in batch if isinstance(item, _Preprocessed)]))
        return [next(replies) if isinstance(item, _Preprocessed) else item for item in batch]

    def encode_response(self, output: Reply) -> Reply:
        return output

    def _answer(self, items: list[_Preprocessed]) -> list[Reply]:
        try:
            started = time.monotonic()
            rows = [row.inputs for item in items for row in item.encoded.rows]
            outputs, replies = iter(self._batcher.run(rows)), list[Reply]()
            seconds = time.monotonic() - started
            for item in items:
                own = [next(outputs) for _ in item.encoded.rows]
                waited = started - item.call.queued - item.seconds
                parts = {"preprocess": item.seconds, "queue": waited, "model": seconds}
                facts = {name: 1e3 * part for name, part in parts.items()} | {"batch": len(items)}
                headers = timing_header(facts) | {"X-Batching": self._batcher.method}
                replies.append((as_json(*self._predictor.answer(item.encoded, own)), 200, headers))
            return replies
        except Exception as error:
            if items[1:]:  # one request must not fail the others
                return [reply for item in items for reply in self._answer([item])]
            traceback.print_exc(limit=0)
            return [_refusal(error, 503 if isinstance(error, MemoryError) else 422)]


def _refusal(error: Exception, status: int) -> Reply:
    return json.dumps(error_body(str(error) or type(error).__name__)), status, {}
