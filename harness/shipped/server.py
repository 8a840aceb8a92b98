"""Serve a deployment with LitServe, which owns the workers, their queue and the batching.

This adds the limits on requests, the form of errors, and a start and an end that lose no request.
"""

import argparse
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import threading
import time
from asyncio import Event
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn
from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from litserve import LitAPI, LitServer
from litserve.specs.base import LitSpec
from litserve.utils import ResponseBufferItem, WorkerSetupStatus, wrap_litserve_start

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FLAGS = {
    "host": "the address to listen on; 0.0.0.0 takes requests from other machines",
    "port": "the port to listen on; 0 takes any free one",
    "workers": "how many batches or generations run at once",
    "max_batch": "the most requests in a batch",
    "batch_wait_ms": "how long a batch's first request may wait for others",
    "max_queue": "the most requests that are held at once; others get status 429",
    "max_request_mb": "the largest request; a larger one gets status 413",
}
_MAY_BE_ZERO = ("port", "batch_wait_ms")


@dataclass(frozen=True)
class Settings:
    model: str  # its name
    workers: int = 1
    max_batch: int = 1
    batch_wait_ms: float = 0.0
    max_queue: int = 256
    max_request_mb: int = 16
    host: str = "127.0.0.1"
    port: int = 8000


class Call(NamedTuple):
    """Holds a request on its way to a worker."""

    route: str
    body: dict[str, Any]
    queued: float  # by time.monotonic, which all processes share
    slot: int
    number: int


class Routes(LitSpec):  # type: ignore[misc]
    """Runs in the process that speaks HTTP. A workload's subclass adds the endpoints."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.api_path, self.settings = "/predict", settings
        # The number of the request in each slot. Workers read it to see who still waits.
        self.slots = multiprocessing.RawArray("q", settings.max_queue)
        self._free, self._count = list(range(settings.max_queue)), 0

    @asynccontextmanager
    async def submitted(self, request: Request) -> AsyncIterator[tuple[dict[str, Any], Any]]:
        """Queue a request within the limits, and give its body and the place of its replies."""
        if not self._free:
            problem = f"the server holds {self.settings.max_queue} requests already; try again"
            raise HTTPException(429, problem, {"Retry-After": "1"})
        slot, self._count = self._free.pop(), self._count + 1
        self.slots[slot] = number = self._count
        try:
            body = await self._body_of(request)
            call = Call(request.url.path, body, time.monotonic(), slot, number)
            self.response_buffer[number] = ResponseBufferItem(Event(), deque())
            self.request_queue.put((self.response_queue_id, number, call.queued, call))
            yield body, self.response_buffer[number]
        finally:
            self.response_buffer.pop(number, None)
            self.slots[slot] = 0
            self._free.append(slot)

    async def _body_of(self, request: Request) -> dict[str, Any]:
        data, limit = bytearray(), self.settings.max_request_mb
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit * 2**20:
                raise HTTPException(413, f"the request is larger than the limit of {limit} MB")
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(data), dict):
                return body
        raise HTTPException(400, "the request's body is not a JSON object; a file goes in base64")


class Worker(LitAPI):  # type: ignore[misc]
    """Runs in a process that holds the model. A workload's subclass answers the calls."""

    shares_model = False  # its `workers` are threads of one process

    def __init__(self, folder: Path, routes: Routes, **options: Any) -> None:
        super().__init__(spec=routes, **options)
        self.folder, self.settings, self.slots = folder, routes.settings, routes.slots

    def setup(self, device: str) -> None:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        self.load(runpy.run_path(str(self.folder / "run.py")))

    def load(self, script: dict[str, Any]) -> None:
        """Load the model with the functions of `run.py`."""
        raise NotImplementedError

    def is_awaited(self, call: Call) -> bool:
        return bool(self.slots[call.slot] == call.number)


def input_of(call: Call) -> Any:
    if "input" not in call.body:
        raise ValueError('expected {"input": ...}')
    return call.body["input"]


def error_body(message: str) -> dict[str, Any]:
    """Put an error in the form that OpenAI's clients read."""
    return {"error": {"message": message}}


def timing_header(parts: dict[str, float]) -> dict[str, str]:
    """Tell a request's parts, which are milliseconds or counts, in the standard header."""
    return {"Server-Timing": ", ".join(f"{name};dur={value:.3f}" for name, value in parts.items())}


def serve(worker_class: Callable[[Path, Settings], Worker], folder: Path, usual: Settings) -> None:
    settings = _with_flags(usual)
    logging.getLogger("litserve").setLevel(logging.WARNING)
    worker = worker_class(folder, settings)
    server = LitServer(
        worker,
        accelerator="cpu",  # the model's own settings name its device
        workers_per_device=1 if worker.shares_model else settings.workers,
        timeout=False,
        disable_openapi_url=True,
    )
    server.app.add_exception_handler(HTTPException, _error_response)
    server.app.add_exception_handler(404, _unknown_route)
    # The children inherit this, so a signal to the whole group lets them finish their requests.
    _on_stop_signals(signal.SIG_IGN)
    with wrap_litserve_start(server):
        try:
            _on_stop_signals(signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                _listen(server, settings)
        finally:
            _on_stop_signals(signal.SIG_IGN)
            for process in server.inference_workers:
                process.kill()


def _with_flags(usual: Settings) -> Settings:
    parser = argparse.ArgumentParser(prog="serve.py", description="Serve the model over HTTP.")
    for name, meaning in _FLAGS.items():
        value, flag = getattr(usual, name), f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(value), default=value, help=f"{meaning} ({value})")
    given = vars(parser.parse_args())
    for name, value in given.items():
        if name != "host" and not value >= (least := 0 if name in _MAY_BE_ZERO else 1):
            parser.error(f"--{name.replace('_', '-')} is at least {least}")
    return replace(usual, **given)


def _listen(server: Any, settings: Settings) -> None:
    """Answer requests once every worker is ready, until a signal comes or a worker dies."""
    bound, sentinels = _bound(settings), [p.sentinel for p in server.inference_workers]
    while any(status != WorkerSetupStatus.READY for status in server.workers_setup_status.values()):
        if multiprocessing.connection.wait(sentinels, timeout=0.02):
            sys.exit("error: a worker could not load the model")
    http = uvicorn.Server(uvicorn.Config(server.app, log_level="warning", timeout_keep_alive=60))

    def watch_workers() -> None:
        multiprocessing.connection.wait(sentinels)
        logging.disable()  # the requests that it held are cancelled, each with a traceback
        http.should_exit = http.force_exit = True

    threading.Thread(target=watch_workers, daemon=True).start()
    bound.listen(http.config.backlog)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    print(f"listening on http://{host}:{bound.getsockname()[1]}", flush=True)
    http.run([bound])  # after a signal, it finishes its requests and then raises the signal again
    sys.exit("error: a worker has died")


def _bound(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        bound.bind((settings.host, settings.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"error: cannot listen on {settings.host}, port {settings.port}: {error}")
    return bound


async def _error_response(request: Request, error: Any) -> JSONResponse:
    return JSONResponse(error_body(error.detail), error.status_code, error.headers)


async def _unknown_route(request: Request, error: Any) -> JSONResponse:
    return JSONResponse(error_body("there is no such route; POST /predict answers a sample"), 404)


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
