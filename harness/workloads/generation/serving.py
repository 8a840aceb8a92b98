"""Serve generations: `POST /predict`, and OpenAI's completions and chat APIs."""

import asyncio
import json
import queue
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from litserve.utils import LitAPIStatus

from harness.protocol.tensors import Inputs
from harness.shipped.server import (
    Call,
    Routes,
    Settings,
    Worker,
    error_body,
    input_of,
    timing_header,
)
from harness.workloads.generation.generator import Generator
from harness.workloads.generation.openai_api import CHAT, COMPLETIONS, Limits, Replies, messages_of


class _Failure(NamedTuple):
    status: int
    message: str


class _End(NamedTuple):
    text: Any
    finish_reason: str
    usage: dict[str, int]
    served_ms: dict[str, float]


_Event = str | _Failure | _End  # a worker sends each token's text, and then one of the others


class _GenerationRoutes(Routes):
    stream = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for route in ("/predict", COMPLETIONS, CHAT):
            self.add_endpoint(route, self.answer, ["POST"])
        self.add_endpoint("/v1/models", self.models, ["GET"])

    async def models(self) -> Response:
        model = {"id": self.settings.model, "object": "model", "created": 0, "owned_by": "harness"}
        return JSONResponse({"object": "list", "data": [model]})

    async def answer(self, request: Request) -> Response:
        events = self._events(request)
        body, event = await anext(events), await anext(events)  # so a refusal has its status
        replies = Replies(self.settings.model, is_chat=request.url.path == CHAT)
        if isinstance(event, str) and body.get("stream") and request.url.path != "/predict":
            chunks = _chunks(event, events, replies, bool(body.get("stream_options")))
            return StreamingResponse(chunks, media_type="text/event-stream")
        async with aclosing(events):
            while isinstance(event, str):
                if await request.is_disconnected():
                    return Response(status_code=499)
                event = await anext(events)
        if isinstance(event, _Failure):
            raise HTTPException(*event)
        headers = timing_header(event.served_ms | {"tokens": event.usage["completion_tokens"]})
        if request.url.path == "/predict":
            return JSONResponse({"answer": event.text}, headers=headers)
        whole = replies.whole(event.text, event.finish_reason)
        return JSONResponse(whole | {"usage": event.usage}, headers=headers)

    async def _events(self, request: Request) -> AsyncGenerator[Any, None]:
        """Yield the request's body, and then its events. Closing this ends the generation."""
        async with self.submitted(request) as (body, replies):
            yield body
            async for event, status in self.data_streamer(
                replies.response_queue, replies.event, True
            ):
                has_failed = status == LitAPIStatus.ERROR
                yield _Failure(500, "the worker failed") if has_failed else event


async def _chunks(
    first: str, events: AsyncGenerator[Any, None], replies: Replies, with_usage: bool
) -> AsyncIterator[str]:
    def line(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    async with aclosing(events):
        yield line(replies.chunk(first, is_first=True))
        while isinstance(event := await anext(events), str):
            yield line(replies.chunk(event))
    if isinstance(event, _Failure):
        yield line(error_body(event.message))
        return
    yield line(replies.chunk("", event.finish_reason))
    if with_usage:
        yield line(replies.empty_chunk() | {"usage": event.usage, "served_ms": event.served_ms})
    yield "data: [DONE]\n\n"


class ModelWorker(Worker):
    shares_model = True

    def __init__(self, folder: Path, settings: Settings) -> None:
        super().__init__(folder, _GenerationRoutes(settings), enable_async=True)

    def load(self, script: dict[str, Any]) -> None:
        first: Generator = script["load_answerer"]()
        timed = {name: array[:1] for name, array in script["read"]("inputs-0.npz").items()}
        first.generate(timed, 2, None)  # so that no caller pays for the first run
        self._pool, self._idle = ThreadPoolExecutor(self.settings.workers), queue.LifoQueue[Any]()
        for generator in (
            *(first.for_another_thread() for _ in range(1, self.settings.workers)),
            first,
        ):
            self._idle.put(generator)

    async def decode_request(self, request: Call) -> Call:
        return request

    async def predict(self, call: Call) -> AsyncIterator[_Event]:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[_Event]()
        self._pool.submit(
            self._answer, call, lambda e: loop.call_soon_threadsafe(events.put_nowait, e)
        )
        while isinstance(event := await events.get(), str):
            yield event
        yield event

    async def encode_response(self, output: AsyncIterator[_Event]) -> AsyncIterator[_Event]:
        async for event in output:
            yield event

    def _answer(self, call: Call, send: Callable[[_Event], object]) -> None:
        generator, started = self._idle.get(), time.monotonic()
        status = 400  # whatever fails before the model runs is the request's fault
        try:
            limits, inputs = Limits.of(call.body), _inputs_of(call, generator)
            status = 500
            send(self._generate(call, generator, inputs, limits, started, send))
        except Exception as error:
            if status == 500 and not isinstance(error, ValueError):
                traceback.print_exc()
            status = 400 if isinstance(error, ValueError) else status
            send(_Failure(status, str(error) or type(error).__name__))
        finally:
            self._idle.put(generator)

    def _generate(
        self,
        call: Call,
        generator: Generator,
        inputs: Inputs,
        limits: Limits,
        started: float,
        send: Callable[[_Event], object],
    ) -> _End:
        sent, has_stopped, preprocessed = "", False, time.monotonic()

        def shown(text: str) -> str:
            nonlocal has_stopped
            text, has_stopped = limits.cut(text if call.route == COMPLETIONS else text.strip())
            return text

        def on_text(text: Any) -> None:
            nonlocal sent
            piece = limits.settled(shown(text))[len(sent) :] if generator.tokenizer else ""
            sent += piece
            send(piece)

        def has_enough() -> bool:
            return has_stopped or not self.is_awaited(call)

        if has_enough():
            raise ValueError("its caller has left")
        made = generator.generate(
            inputs, limits.max_tokens, on_text, has_enough, limits.ignores_end
        )
        text = shown(made.text) if generator.tokenizer else made.text
        if generator.tokenizer and (rest := text[len(sent) :]):
            send(rest)
        prompt = next(iter(inputs.values())).shape[1]
        usage = {"prompt_tokens": prompt, "completion_tokens": made.tokens}
        parts = {
            "preprocess": preprocessed - started,
            "queue": started - call.queued,
            "model": time.monotonic() - preprocessed,
        }
        return _End(
            text,
            "stop" if made.has_ended or has_stopped else "length",
            usage | {"total_tokens": prompt + made.tokens},
            {name: 1e3 * seconds for name, seconds in parts.items()},
        )


def _inputs_of(call: Call, generator: Generator) -> Inputs:
    if call.route == "/predict":
        return generator.inputs_of(*generator.from_request(input_of(call)))
    if not generator.tokenizer or generator.plan["frames"]:
        raise ValueError("this model takes no text; use /predict")
    if call.route == CHAT:
        if not generator.preprocess.chat:
            raise ValueError(f"this model has no chat template; use {COMPLETIONS}")
        return generator.inputs_of(messages_of(call.body))
    if not isinstance(prompt := call.body.get("prompt"), str):
        raise ValueError("`prompt` is one text")
    return {"input_ids": np.array([generator.preprocess.as_prompt(prompt)], np.int64)}
