"""Step a transformers model with its own cache. A deployment script holds a copy of this code."""

import functools
import inspect
from typing import Any

import torch


class TorchDecoder:
    route = "transformers' model and its dynamic cache, in a plain greedy loop"

    def __init__(self, module: Any, device: Any, floats: Any) -> None:
        self._module, self._device, self._floats = module, device, floats

    def client(self) -> "TorchDecoder":
        return TorchDecoder(self._module, self._device, self._floats)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def start(self, batch: int, source: Any, length: int) -> None:
        self._cache = self._encoded = None
        if source is not None:
            tensor = torch.from_numpy(source)
            tensor = tensor.to(self._device, self._floats if tensor.is_floating_point() else None)
            self._encoded = self._module.get_encoder()(tensor)[0]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def step(self, tokens: Any) -> Any:
        tokens = torch.from_numpy(tokens).to(self._device)
        outputs = self._module(**step_arguments(self._module, tokens, self._cache, self._encoded))
        self._cache = cache_of(outputs)
        return outputs.logits[:, -1].float().numpy(force=True)


def step_arguments(module: Any, tokens: Any, cache: Any, encoded: Any) -> dict[str, Any]:
    """Build the arguments of one decoding step. `encoded` is the encoder's output, if any."""
    accepted = _parameters(module.forward)
    arguments = {"cache" if "cache" in accepted else "past_key_values": cache, "use_cache": True}
    if "logits_to_keep" in accepted:
        arguments["logits_to_keep"] = 1
    if encoded is None:
        return arguments | {"input_ids": tokens}
    return arguments | {"decoder_input_ids": tokens, "encoder_outputs": (encoded,)}


def cache_of(outputs: Any) -> Any:
    return outputs["cache" if "cache" in outputs else "past_key_values"]


@functools.cache
def _parameters(forward: Any) -> set[str]:
    return set(inspect.signature(forward).parameters)
