"""Ask a server for generations: through OpenAI's API, or for a clip through `/predict`."""

import json
import os
import uuid
from contextlib import suppress
from itertools import product
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from harness.protocol.job import FORCED, Job
from harness.protocol.tensors import Array
from harness.worker.caller import Call, Caller, Calls, RequestError
from harness.worker.tensors import read_group
from harness.workloads.forward.caller import PredictCaller
from harness.workloads.generation.limits import within_limits
from harness.workloads.generation.prompts import Spelling

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
_REFUSED = (400, 404, 405, 422, 500, 501)  # for a form of request that a server does not know
# Beyond OpenAI's own fields, by falling preference. These keep a repeated prompt out of the caches
# of llama-server and vLLM.
_EXTRAS: list[dict[str, Any]] = [
    {"ignore_eos": True, "cache_prompt": False, "cache_salt": None},
    {"ignore_eos": True},
    {},
]
_LEAST_AGREEMENT = 0.5  # below it, the server runs another model


class _Prompt(NamedTuple):
    tokens: list[int]
    new_tokens: int


class _Form(NamedTuple):
    route: str
    as_tokens: bool
    extras: dict[str, Any]


class _GenerationCaller(Caller):
    def columns(self, made: Calls) -> dict[str, Array]:
        """A failed request has no tokens, and its first one is as late as its end."""
        rows = [
            (whole, 1, 0) if call.failure else (call.parts["first"], *[call.parts["tokens"]] * 2)
            for call, whole in zip(made.calls, made.latencies, strict=True)
        ]
        return dict(zip(("first_token_ns", "steps", "tokens"), np.array(rows).T, strict=True))

    def within_limits(self, made: Calls) -> Array:
        parts, keys = self.columns(made), self.job.scenario
        times = made.latencies / 1e6, parts["first_token_ns"] / 1e6, parts["steps"]
        return within_limits(*times, keys.get("max_ttft"), keys.get("max_tpot"))


class ClipCaller(_GenerationCaller, PredictCaller):
    async def send(self, request: int, call: Call) -> None:
        await super().send(request, call)
        call.parts = {"first": call.ended - call.started, "tokens": int(call.reported["tokens"])}

    def facts(self) -> dict[str, Any]:
        return {"route": "POST /predict", "audio_seconds": None, "streamed": False}


class OpenAiCaller(_GenerationCaller):
    _form: _Form

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, plan = job.settings, job.model.generation
        assert plan
        self.key = os.environ.get(settings.get("api_key_env", ""), "").strip()
        tokenizer = settings["tokenizer"]
        self._spelling = Spelling(Path(tokenizer), settings["chat"]) if tokenizer else None
        self.requests = []
        for inputs in map(read_group, job.groups):  # each asks for as many as the reference made
            count = (inputs[FORCED][0] >= 0).sum() if FORCED in inputs else plan.new_tokens
            self.requests.append([_Prompt(inputs["input_ids"][0].tolist(), int(count))])
        self._route = next((r for r in (_CHAT, _COMPLETIONS) if self.url.endswith(r)), None)
        self._base = self.url.removesuffix(self._route or "") + (
            "" if settings["is_remote"] else "/v1"
        )
        self._model = settings.get("model")

    async def begin(self) -> None:
        """Find the model's name, and the closest form of request that the server takes."""
        self._model = self._model or await self._listed_model()
        routes = [(_COMPLETIONS, True), (_COMPLETIONS, False), (_CHAT, False)]
        routes = [
            (r, ids) for r, ids in routes if self._route in (None, r) and (ids or self._spelling)
        ]
        routes = routes if self.job.settings["is_remote"] else [(_COMPLETIONS, False)]
        refusal = RequestError("the model has no tokenizer, and a chat needs text")
        for (route, as_tokens), extras in product(routes, _EXTRAS):
            self._form = _Form(route, as_tokens, extras)
            try:
                await self._stream(self.requests[0][0]._replace(new_tokens=1), Call(0, 0))
                return
            except RequestError as error:
                if error.status not in _REFUSED:
                    raise
                refusal = refusal if refusal.status and error.status == 404 else error
        raise refusal

    async def send(self, request: _Prompt, call: Call) -> None:
        await self._stream(request, call)

    async def judge(self) -> dict[str, Any]:
        """Compare a remote server's text with the reference's, as far as each first differs."""
        texts = self.job.settings["texts"]
        if not self.job.settings["is_remote"]:
            return {}
        if not (texts and self._spelling):
            return {"unchecked": "there is no reference, or no tokenizer to spell its answers"}
        agreed, differing, failures = 0, 0, list[str]()
        for prompt, expected in texts:
            self.requests = [[_Prompt(prompt, len(expected))]]
            if not (failure := (await self.call(0)).failure):
                agreed += (count := self._spelling.agreeing(self._last_text, expected))
                differing += count < len(expected)
            failures += [failure] if failure else []
        if 2 * len(failures) >= len(texts):  # a server may refuse a few, as for broken characters
            return {"unchecked": f"the requests for its text failed: {failures[0]}"}
        error = differing / (agreed + differing)
        check: dict[str, Any] = {"error": error, "top1_agreement": 1 - error, "tolerance": 0}
        if 1 - error < _LEAST_AGREEMENT:
            check["mismatch"] = (
                f"its text follows the reference's at only {1 - error:.0%} of tokens"
            )
        return check

    def facts(self) -> dict[str, Any]:
        answered = [call for call in self.made.calls if not call.failure]

        def share(part: str, whole: str) -> float | None:
            pairs = [
                (call.parts[part], call.parts[whole]) for call in answered if part in call.parts
            ]
            return sum(a for a, _ in pairs) / sum(b for _, b in pairs) if pairs else None

        prompts = "token ids" if self._form.as_tokens else "text"
        return {
            "route": f"POST {self._form.route} with {prompts}, streamed",
            "audio_seconds": None,
            "streamed": any(c.parts["chunks"] > 1 or c.parts["tokens"] == 1 for c in answered),
            "calls": {
                "tokens_made": share("tokens", "wanted"),
                "prompt_tokens_read": share("read", "prompt"),
                "prompt_tokens_cached": share("cached", "prompt"),
            },
        }

    async def _listed_model(self) -> str:
        """Choose the one that is named like ours, or the only one. A server need not list any."""
        own, names = self.job.settings["model_name"], []
        with suppress(RequestError, ValueError, LookupError, TypeError):
            async with self.response(f"{self._base}/models", None) as response:
                names = [str(model["id"]) for model in json.loads(await response.read())["data"]]
        alike = [name for name in names if own.lower().split("/")[-1] in name.lower()]
        if names[1:] and len(alike) != 1 and own not in names:
            listed = ", ".join(names[:8])
            raise RequestError(
                f"it has several models, so name one in `options: {{model: }}`: {listed}"
            )
        return str(own if own in names else next(iter(alike or names), own))

    def _body(self, prompt: _Prompt) -> bytes:
        route, as_tokens, extras = self._form
        body = {"model": self._model, "max_tokens": prompt.new_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **extras}
        if "cache_salt" in extras:
            body["cache_salt"] = uuid.uuid4().hex
        if as_tokens or not self._spelling:
            body["prompt"] = prompt.tokens
        elif route == _CHAT:
            body["messages"] = [{"role": "user", "content": self._spelling.message(prompt.tokens)}]
        else:
            body["prompt"] = self._spelling.text(prompt.tokens)
        return json.dumps(body).encode()

    async def _stream(self, prompt: _Prompt, call: Call) -> None:
        body, pieces, usage = self._body(prompt), list[str](), dict[str, Any]()
        call.started, first, has_ended = perf_counter_ns(), 0, False
        async with self.response(self._base + self._form.route, body) as response:
            try:
                async for line in response.content:
                    if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                        has_ended |= line.startswith(b"data:")
                        continue
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise RequestError(f"the stream ended in an error: {chunk['error']}")
                    usage, call.reported = chunk.get("usage") or usage, chunk.get("served_ms", {})
                    for choice in chunk.get("choices") or []:
                        has_ended |= bool(choice.get("finish_reason"))
                        if (piece := _text_of(choice)) is not None:
                            first = first or perf_counter_ns()
                            pieces.append(piece)
            except (ValueError, AttributeError, TypeError) as error:
                raise RequestError(f"the stream is not OpenAI's: {error}") from None
        call.ended, self._last_text = perf_counter_ns(), "".join(pieces)
        if not has_ended:
            raise RequestError("the stream broke off" if pieces else "the answer is no stream")
        counted = self._spelling.count(self._last_text) if self._spelling and not usage else 0
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        facts = {
            "first": (first or call.ended) - call.started,
            "tokens": usage.get("completion_tokens") or max(1, counted, len(pieces)),
            "chunks": len(pieces),
            "wanted": prompt.new_tokens,
            "prompt": len(prompt.tokens),
            "read": usage.get("prompt_tokens"),
            "cached": cached,
        }
        call.parts = {name: value for name, value in facts.items() if value is not None}


def _text_of(choice: dict[str, Any]) -> str | None:
    """Return a chunk's new text, or None if it holds no token: only a role, or the text's end."""
    delta = choice.get("delta") or {"content": choice.get("text")}
    text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
    is_hidden_token = delta.get("content") == "" and not (
        delta.get("role") or choice.get("finish_reason")
    )
    return text or ("" if is_hidden_token else None)
