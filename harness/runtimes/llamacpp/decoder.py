"""Step a model in llama.cpp. A deployment script holds a copy of this code."""

import os
from typing import Any

import llama_cpp
import numpy as np

_CONTEXT_STEP = 256  # tokens
_ERROR = 4  # the level of a log message
_errors: list[str] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        _errors.append(text.decode(errors="replace").strip())


def load_gguf(path: Any, settings: dict[str, Any]) -> Any:
    llama_cpp.llama_log_set(_keep_errors, None)
    llama_cpp.llama_backend_init()
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers = 0
    if settings["device"] != "cpu":
        if not llama_cpp.llama_supports_gpu_offload():
            remedy = f"install it with CMAKE_ARGS={settings['flag']}" if settings["flag"] else ""
            raise RuntimeError(f"this build of llama.cpp finds no GPU; {remedy}".strip("; "))
        parameters.n_gpu_layers, parameters.main_gpu = -1, settings["index"]
        parameters.split_mode = llama_cpp.LLAMA_SPLIT_MODE_NONE
    return _checked(llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters), "load it")


def _checked(result: Any, action: str) -> Any:
    if not result:
        raise RuntimeError(f"llama.cpp cannot {action}: {_errors[0] if _errors else 'no reason'}")
    return result


class LlamaCppDecoder:
    """Has a context of its own, which grows to the longest sequence that it is given."""

    route = "llama.cpp's own steps in a plain greedy loop, with a context for each client"

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        self._model, self._settings = model, settings
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.context: Any = None
        self._batch: Any = None
        self._size = 0, 0

    def client(self) -> "LlamaCppDecoder":
        return LlamaCppDecoder(self._model, self._settings)

    def start(self, batch: int, source: Any, length: int) -> None:
        if batch != self._size[0] or length > self._size[1]:
            self._create_context(batch, -(-length // _CONTEXT_STEP) * _CONTEXT_STEP)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self._position = 0

    def _create_context(self, batch: int, length: int) -> None:
        if self.context:
            llama_cpp.llama_free(self.context)
            llama_cpp.llama_batch_free(self._batch)
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = batch * length
        parameters.n_seq_max = batch
        parameters.n_threads = parameters.n_threads_batch = self._settings["threads"]
        parameters.offload_kqv = parameters.op_offload = self._settings["device"] != "cpu"
        if self._settings["cache"] == "fp32":  # flash attention would round it to fp16
            parameters.type_k = parameters.type_v = llama_cpp.GGML_TYPE_F32
            parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = llama_cpp.llama_init_from_model(self._model, parameters)
        self.context, self._size = _checked(context, "create a context"), (batch, length)
        self._batch = llama_cpp.llama_batch_init(batch * length, 0, 1)

    def step(self, tokens: Any) -> Any:
        batch, (rows, count) = self._batch, tokens.shape
        for place, token in enumerate(tokens.ravel().tolist()):
            row, offset = divmod(place, count)
            batch.token[place], batch.pos[place] = token, self._position + offset
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, row
            batch.logits[place] = offset == count - 1
        batch.n_tokens = tokens.size
        self._position += count
        _checked(not llama_cpp.llama_decode(self.context, batch), "run it")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (rows, self._words))
