"""Generate with OpenVINO GenAI's own loop. A deployment script holds a copy of this code.

Its pipelines give no logits, so those come from the same IR on plain OpenVINO.
"""

import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from harness.protocol.engine import WAVEFORM, Engine, OnToken, encoder_input

Fields = Mapping[str, Any]

_CHECKED = "its logits are checked on plain OpenVINO"
_CHECKED_AT_ONCE = 256  # tokens
_TOKENS_A_STEP = 2048  # a longer prompt is read in parts, between which others get their tokens


def load_engine(folder: Path, plan: Fields, settings: Fields) -> Engine:
    return (_Whisper if plan["frames"] else _ContinuousBatching)(folder, settings)


class _Exported(Engine):
    def __init__(self, folder: Path, settings: Fields) -> None:
        self._device, self._properties = settings["device"], settings["properties"]

        @cache
        def plain(name: str) -> Any:
            model = ov.Core().compile_model(folder / name, self._device, self._properties)
            return model.create_infer_request()

        self._plain = plain

    def _run_plain(self, name: str, goes_on: bool = False, **inputs: Any) -> Any:
        request = self._plain(name)
        if not goes_on:
            request.reset_state()
        ports = request.get_compiled_model().inputs
        return request.infer({n: inputs[n] for p in ports for n in p.names if n in inputs})[0]


@dataclass
class _Request:
    prompts: Any
    config: Any
    on_token: OnToken
    handles: list[Any] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)


class _ContinuousBatching(_Exported):
    """Steps the pipeline on one thread, and adds the clients' requests between two steps."""

    route = f"OpenVINO GenAI's own loop, which batches requests continuously; {_CHECKED}"
    batches_continuously = True

    def __init__(self, folder: Path, settings: Fields) -> None:
        super().__init__(folder, settings)
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = _TOKENS_A_STEP
        self._pipeline = genai.ContinuousBatchingPipeline(
            folder, scheduler, self._device, self._properties
        )
        self._waiting, self._numbers = SimpleQueue[_Request](), itertools.count()
        self._thread = ThreadPoolExecutor(1)

    def generate(self, plan: Fields, inputs: Fields, on_token: OnToken) -> None:
        if plan["banned"] or plan["banned_first"]:
            raise ValueError("OpenVINO GenAI cannot suppress the tokens that this model bans")
        config = genai.GenerationConfig(max_new_tokens=plan["new_tokens"])
        config.stop_token_ids, config.ignore_eos = set(plan["stop"]), not plan["stop"]
        self._waiting.put(request := _Request(inputs["input_ids"], config, on_token))
        self._thread.submit(self._serve)
        request.done.result()

    def _serve(self) -> None:
        running: list[_Request] = []
        try:
            while running or not self._waiting.empty():
                while not self._waiting.empty():
                    running.append(self._waiting.get())
                    self._add(running[-1])
                self._pipeline.step()
                running = [request for request in running if not self._report(request)]
        except Exception as error:
            for request in (request for request in running if not request.done.done()):
                request.done.set_exception(error)

    def _add(self, request: _Request) -> None:
        for prompt in request.prompts:
            tensor, number = ov.Tensor(np.array(prompt[None])), next(self._numbers)
            request.handles.append(self._pipeline.add_request(number, tensor, request.config))

    def _report(self, request: _Request) -> bool:
        """Pass on a request's new tokens, and return whether it has ended."""
        for row, handle in enumerate(request.handles):
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        if request.on_token(row, token) is True:
                            handle.stop()
        statuses = {handle.get_status() for handle in request.handles}
        if genai.GenerationStatus.IGNORED in statuses:
            raise MemoryError("OpenVINO GenAI has no room for a request in its cache")
        if ended := genai.GenerationStatus.RUNNING not in statuses:
            request.done.set_result(None)
        return ended

    def logits(self, plan: Fields, inputs: Fields, tokens: Any) -> Any:
        fed = np.hstack([inputs["input_ids"], tokens[:, :-1]])
        # It gives every position's logits, so the prompt is read in parts, and theirs are dropped.
        first = fed.shape[1] - tokens.shape[1]
        for start, end in itertools.pairwise([*range(0, first, _CHECKED_AT_ONCE), first, None]):
            logits = self._run_plain(
                "openvino_model.xml",
                goes_on=bool(start),
                input_ids=np.array(fed[:, start:end]),
                attention_mask=np.ones_like(fed[:, :end]),
                position_ids=np.array(np.indices(fed.shape)[1][:, start:end]),
                beam_idx=np.arange(len(fed), dtype=np.int32),
            )
        return logits


class _Streamer(genai.StreamerBase):  # type: ignore[misc]
    def __init__(self, row: int, on_token: OnToken) -> None:
        super().__init__()
        self._row, self._on_token = row, on_token

    def write(self, tokens: int | list[int]) -> Any:
        for token in [tokens] if isinstance(tokens, int) else tokens:
            self._on_token(self._row, token)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class _Whisper(_Exported):
    route = f"OpenVINO GenAI's Whisper pipeline, on one clip at a time, from its sound; {_CHECKED}"

    def __init__(self, folder: Path, settings: Fields) -> None:
        super().__init__(folder, settings)
        self._pipeline = genai.WhisperPipeline(folder, self._device, **self._properties)
        self._busy = threading.Lock()

    def generate(self, plan: Fields, inputs: Fields, on_token: OnToken) -> None:
        if WAVEFORM not in inputs:
            raise ValueError("OpenVINO GenAI's Whisper takes sounds, and not their features")
        config = self._pipeline.get_generation_config()
        config.max_new_tokens, config.ignore_eos = plan["new_tokens"], not plan["stop"]
        config.num_beams, config.do_sample = 1, False
        fixed = {allowed[0] for allowed in plan["prefix"] if not allowed[1:]}
        if config.is_multilingual:
            languages = config.lang_to_id.items()
            config.language = next((name for name, token in languages if token in fixed), None)
            config.task = "translate" if config.translate_token_id in fixed else "transcribe"
        with self._busy:
            for row, frames in enumerate(inputs[WAVEFORM]):
                self._pipeline.generate(frames.ravel(), config, streamer=_Streamer(row, on_token))

    def logits(self, plan: Fields, inputs: Fields, tokens: Any) -> Any:
        features = encoder_input(plan, inputs["input_features"])
        encoded = self._run_plain("openvino_encoder_model.xml", input_features=features)

        def decode(columns: list[Any]) -> Any:
            return self._run_plain(
                "openvino_decoder_model.xml",
                input_ids=np.stack(columns, axis=1),
                encoder_hidden_states=encoded,
                cache_position=np.arange(len(columns)),
                beam_idx=np.arange(len(tokens), dtype=np.int32),
            )

        fed: list[Any] = []
        for allowed in map(np.array, plan["prefix"]):
            choices = decode(fed)[:, -1, allowed].argmax(axis=1) if allowed[1:].size else 0
            fed.append(np.broadcast_to(allowed[choices], len(tokens)))
        return decode([*fed, *tokens.T[:-1]])[:, -tokens.shape[1] :]
