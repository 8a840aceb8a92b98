"""Step a model in onnxruntime-genai. A deployment script holds a copy of this code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og


def load_built_model(config_file: Path, settings: dict[str, Any]) -> Any:
    og.disable_telemetry_events()
    stored = json.loads(config_file.read_bytes())["model"]
    # It would end a text by itself, and mask a prompt's padding token, which may be a chat's too.
    # Only the padding may lie outside the vocabulary, so a rare token stands in for the end.
    words, ends = stored["vocab_size"], np.ravel(stored["eos_token_id"])
    rare = next(token for token in reversed(range(words)) if token not in ends)
    unused = {"eos_token_id": rare, "pad_token_id": words}
    threads = {"session_options": {"intra_op_num_threads": settings["threads"]}}
    parts = {part: threads for part in ("decoder", "encoder") if part in stored}
    config = og.Config(str(config_file.parent))
    config.overlay(json.dumps({"model": unused | parts}))
    return og.Model(config)


class OrtGenAiDecoder:
    route = (
        "onnxruntime-genai's own steps in a plain greedy loop, with a generator for each request"
    )

    def __init__(self, model: Any) -> None:
        self._model = model

    def client(self) -> "OrtGenAiDecoder":
        return OrtGenAiDecoder(self._model)

    def start(self, batch: int, source: Any, length: int) -> None:
        parameters = og.GeneratorParams(self._model)
        parameters.set_search_options(
            max_length=length, batch_size=batch, do_sample=False, num_beams=1, repetition_penalty=1
        )
        self._generator: Any = None  # so that its cache is freed first
        self._generator = og.Generator(self._model, parameters)
        self._source = source
        self._logits: Any = None

    def step(self, tokens: Any) -> Any:
        generator, tokens = self._generator, np.ascontiguousarray(tokens, np.int32)
        if self._logits is None and self._source is not None:
            inputs = og.NamedTensors()
            inputs["audio_features"] = np.ascontiguousarray(self._source)
            inputs["input_ids"] = tokens
            generator.set_inputs(inputs)
        elif self._logits is None or len(tokens) == 1:
            generator.append_tokens(tokens)
        else:  # a batch takes no further tokens, so it is made to choose them
            for column in tokens.T:
                generator.get_logits()
                wanted = np.zeros_like(self._logits)
                wanted[np.arange(len(tokens)), 0, column] = 1
                generator.set_logits(wanted)
                generator.generate_next_token()
        self._logits = generator.get_logits()
        return self._logits[:, -1]
