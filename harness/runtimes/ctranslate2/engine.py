"""Generate with CTranslate2's own loop. A deployment script holds a copy of this code."""

import atexit
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from harness.protocol.engine import Engine, OnToken, encoder_input

Fields = Mapping[str, Any]


def load_engine(folder: Path, plan: Fields, arguments: Fields) -> "_Converted":
    kind = _Whisper if plan["frames"] else _Translator if plan["prefix"] else _Generator
    return kind(folder, arguments)


class _Converted(Engine):
    """Holds a converted model, which takes tokens by their spelling."""

    route = "CTranslate2's own loop, with a replica of its state for each client"
    kind: Any

    def __init__(self, folder: Path, arguments: Fields) -> None:
        self.model = self.kind(str(folder), **arguments)
        # Its threads may still hold a callback, and would abort a Python that is shutting down.
        atexit.register(delattr, self, "model")
        self._vocabulary = json.loads(min(folder.glob("*vocabulary.json")).read_bytes())

    def _spelt(self, rows: Any) -> list[list[str]]:
        return [[self._vocabulary[token] for token in row] for row in rows]

    def _greedy(self, plan: Fields, on_token: OnToken) -> dict[str, Any]:
        return {
            "beam_size": 1,
            "end_token": plan["stop"],
            "suppress_sequences": self._spelt([token] for token in plan["banned"]),
            "callback": lambda step: on_token(step.batch_id, step.token_id) is True,
        }


class _Generator(_Converted):
    kind = ctranslate2.Generator

    def generate(self, plan: Fields, inputs: Fields, on_token: OnToken) -> None:
        self.model.generate_batch(
            self._spelt(inputs["input_ids"]),
            max_length=plan["new_tokens"],
            include_prompt_in_result=False,
            **self._greedy(plan, on_token),
        )

    def logits(self, plan: Fields, inputs: Fields, tokens: Any) -> Any:
        fed = np.hstack([inputs["input_ids"], tokens[:, :-1]])
        # Row by row, since it gives the logits of the whole prompt too.
        rows = (_array(self.model.forward_batch([row]))[0] for row in fed.tolist())
        return np.stack([row[-tokens.shape[1] :].copy() for row in rows])


class _Translator(_Converted):
    """It starts a text with the first token of the plan's prefix by itself."""

    kind = ctranslate2.Translator

    def generate(self, plan: Fields, inputs: Fields, on_token: OnToken) -> None:
        to_skip = [len(plan["prefix"]) - 1] * len(inputs["input_ids"])

        def after_prefix(row: int, token: int) -> object:
            to_skip[row] -= 1
            return to_skip[row] < 0 and on_token(row, token)

        nothing = np.empty((len(to_skip), 0), int)
        self._run(plan, inputs, nothing, plan["new_tokens"], **self._greedy(plan, after_prefix))

    def logits(self, plan: Fields, inputs: Fields, tokens: Any) -> Any:
        options = {"beam_size": 1, "end_token": [], "return_logits_vocab": True}
        results = self._run(plan, inputs, tokens[:, :-1], tokens.shape[1], **options)
        return _stacked(results, tokens.shape[1], skipped=len(plan["prefix"]) - 1)

    def _run(self, plan: Fields, inputs: Fields, fed: Any, steps: int, **options: Any) -> Any:
        prefix = [allowed[0] for allowed in plan["prefix"][1:]]
        return self.model.translate_batch(
            self._spelt(inputs["input_ids"]),
            target_prefix=self._spelt([*prefix, *row] for row in fed),
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=len(prefix) + steps,
            **options,
        )


class _Whisper(_Converted):
    route = "CTranslate2's own loop for Whisper, which gives all its tokens at the end"
    kind = ctranslate2.models.Whisper
    streams = False

    def generate(self, plan: Fields, inputs: Fields, on_token: OnToken) -> None:
        # It cannot go on past the end of a text, so for a fixed length that token is banned.
        banned = plan["banned"] + ([] if plan["stop"] else plan["end"])
        nothing, steps = np.empty((len(inputs["input_features"]), 0), int), plan["new_tokens"]
        options = {"suppress_tokens": banned, "suppress_blank": bool(plan["banned_first"])}
        for row, result in enumerate(self._run(plan, inputs, nothing, steps, **options)):
            for token in [*result.sequences_ids[0], *plan["stop"][:1]][:steps]:
                on_token(row, token)

    def logits(self, plan: Fields, inputs: Fields, tokens: Any) -> Any:
        options = {"suppress_tokens": [], "suppress_blank": False, "return_logits_vocab": True}
        results = self._run(plan, inputs, tokens[:, :-1], tokens.shape[1], **options)
        return _stacked(results, tokens.shape[1])

    def _run(self, plan: Fields, inputs: Fields, fed: Any, steps: int, **options: Any) -> Any:
        features = np.ascontiguousarray(encoder_input(plan, inputs["input_features"]))
        encoded = self.model.encode(ctranslate2.StorageView.from_array(features))
        prompts = [[*(allowed[0] for allowed in plan["prefix"]), *row] for row in fed.tolist()]
        if any(allowed[1:] for allowed in plan["prefix"]):
            for prompt, languages in zip(prompts, self.model.detect_language(encoded), strict=True):
                prompt[1] = self._vocabulary.index(languages[0][0])
        # It makes half of `max_length` tokens at most.
        length = min(max(2 * steps, len(plan["prefix"]) + steps), plan["context"])
        return self.model.generate(encoded, prompts, beam_size=1, max_length=length, **options)


def _array(storage: Any) -> Any:
    return np.array(storage.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu))


def _stacked(results: list[Any], steps: int, skipped: int = 0) -> Any:
    """Stack each result's logits, with zeros after a text that has ended."""
    rows = [np.stack([_array(step) for step in r.logits[0][skipped:][:steps]]) for r in results]
    return np.stack([np.pad(row, [(0, steps - len(row)), (0, 0)]) for row in rows])
