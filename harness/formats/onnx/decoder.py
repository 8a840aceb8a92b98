"""Export a generative model as one graph that serves both prefill and decoding.

Its cache goes in as `past.*` and comes out as `present.*`. An encoder is a second graph, which
gives each layer's cross-attention keys and values as `cross.*`.
"""

import traceback
from pathlib import Path
from typing import Any

import onnxscript.optimizer
import torch
import transformers

from harness.build.requests import Export, Exported
from harness.formats.onnx.export import IR_VERSION, OPSET, cause_of, mark_fp32
from harness.formats.torch import modules
from harness.formats.torch.decoder import cache_of, step_arguments
from harness.formats.torch.placement import overflowing_layers
from harness.protocol.backend import encoder_of
from harness.protocol.failures import UnsupportedError, is_out_of_memory

_BATCH, _NEW, _PAST, _SOURCE = 2, 3, 5, 7  # of the example; no two are equal, and none is 1
_ANY = torch.export.Dim.DYNAMIC


def export(task: Export, out: Path) -> Exported:
    model = modules.builder(task.recipe)()
    try:
        with torch.no_grad():
            _export(model, out / "model.onnx", task.opset or OPSET)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        traceback.print_exc()
        raise UnsupportedError(f"it does not export to ONNX: {cause_of(error)}") from error
    return Exported(file=Path("model.onnx"))


def _export(model: Any, path: Path, opset: int) -> None:
    config, cross, encoded = model.config, {}, None
    if config.is_encoder_decoder:
        source, free = torch.ones(_BATCH, _SOURCE, dtype=torch.int64), {0: _ANY, 1: _ANY}
        if model.main_input_name == "input_features":
            source = torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
            free = {0: _ANY}
        cross = _name_cache_tensors("cross", _Encoder(model)(source))
        feed = {model.main_input_name: source}
        _write(_Encoder(model), feed, [free], [*cross], encoder_of(path), opset)
        encoded = model.get_encoder()(source)[0]
    empty = _cache([], [] if cross else None)
    outputs = model(**step_arguments(model, _tokens(_PAST), empty, encoded))
    past = _name_cache_tensors("past", _self_attention_tensors(outputs))
    cross_axes = {0: _ANY} | ({2: _ANY} if model.main_input_name == "input_ids" else {})
    _write(
        _Step(model, len(past), 0 if encoded is None else encoded.shape[-1]),
        {"input_ids": _tokens(_NEW), **past, **cross},
        [{0: _ANY, 1: _ANY}, *[{0: _ANY, 2: _ANY}] * len(past), *[cross_axes] * len(cross)],
        ["logits", *(name.replace("past", "present") for name in past)],
        path,
        opset,
    )


class _Encoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> list[Any]:
        """Run one decoder step to fill the cross-attention cache. The export prunes the rest."""
        encoded = self.model.get_encoder()(inputs[0])[0]
        tokens = torch.zeros(encoded.shape[0], 1, dtype=torch.int64)
        outputs = self.model(**step_arguments(self.model, tokens, _cache([], []), encoded))
        return _flatten_cache(cache_of(outputs).cross_attention_cache)


class _Step(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, count: int, width: int) -> None:
        super().__init__()
        self.model, self._count, self._width = model, count, width

    def forward(self, *inputs: Any) -> list[Any]:
        tokens, past, cross = inputs[0], inputs[1 : 1 + self._count], inputs[1 + self._count :]
        # With its keys and values in the cache, only the shape of the encoder's output is read.
        encoded = torch.zeros(cross[0].shape[0], cross[0].shape[2], self._width) if cross else None
        cache = _cache(past, cross or None)
        outputs = self.model(**step_arguments(self.model, tokens, cache, encoded))
        return [outputs.logits[:, -1], *_self_attention_tensors(outputs)]


def _cache(past: Any, cross: Any) -> Any:
    """Build a cache from alternating keys and values. `cross` is None without an encoder."""

    def filled(tensors: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)  # this would copy what it gets
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        return cache

    if cross is None:
        return filled(past)
    return transformers.EncoderDecoderCache(filled(past), filled(cross))


def _flatten_cache(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _self_attention_tensors(outputs: Any) -> list[Any]:
    cache = cache_of(outputs)
    return _flatten_cache(getattr(cache, "self_attention_cache", cache))


def _name_cache_tensors(stem: str, tensors: list[Any]) -> dict[str, Any]:
    kinds = ("key", "value")
    return {f"{stem}.{n // 2}.{kinds[n % 2]}": t.contiguous() for n, t in enumerate(tensors)}


def _tokens(count: int) -> Any:
    return torch.ones(_BATCH, count, dtype=torch.int64)


def _write(
    module: Any, inputs: dict[str, Any], free: list[Any], outputs: list[str], path: Path, opset: int
) -> None:
    path.parent.mkdir(exist_ok=True)
    program = torch.onnx.export(
        module.eval(), tuple(inputs.values()), input_names=list(inputs), output_names=outputs,
        dynamic_shapes=(tuple(free),), opset_version=opset, dynamo=True, verbose=False,
        optimize=False,  # it takes minutes, and each runtime folds constants itself
    )  # fmt: skip
    program.model.ir_version = min(program.model.ir_version, IR_VERSION)
    layers = overflowing_layers(module)
    for node in program.model.graph:
        mark_fp32(node, node.metadata_props, layers)
        node.metadata_props.clear()  # stack traces, with this machine's paths
    onnxscript.optimizer.remove_unused_nodes(program.model)
    program.save(path, external_data=True)
