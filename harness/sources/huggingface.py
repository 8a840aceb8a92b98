"""Models of the transformers library, from the hub or from a folder."""

import inspect
import json
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from harness.build.requests import Describe, Description
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.modules import library
from harness.matrix.axes import Axis, DeclaredInput
from harness.protocol.failures import UnsupportedError
from harness.protocol.job import Recipe
from harness.sources.hub import Repository


def describe(task: Describe, out: Path) -> Description:
    model, transformers = task.model, library("transformers")
    repository = Repository(str(model.huggingface), "huggingface")
    folder, files = repository.weights()
    text = files[0].read_text(encoding="utf-8")
    built_in = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    stored = json.loads(text)
    names = [*(stored.get("architectures") or []), built_in.get(stored.get("model_type"))]
    if re.search("ForMaskedLM|ForPreTraining", str(names[0])) and repository.is_sentence_model():
        names = names[-1:]  # its embedding comes from the encoder, whatever head it once had
    name = next((n for n in names if isinstance(n, str) and hasattr(transformers, n)), None)
    names_a_kernel = re.search(r'_implementation\w*"\s*:\s*"[^"]*/', text)
    if name is None or names_a_kernel:
        reason = f"{model.huggingface} needs code from its repository, which is never run"
        raise UnsupportedError(reason, "build it in a `python:` factory")
    architecture = getattr(transformers, name)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    accepted = inspect.signature(architecture.forward).parameters
    inputs = [item for item in _transformer_inputs(architecture, config) if item.name in accepted]
    recipe = Recipe("huggingface", name, path=str(folder))
    found = FoundModule(recipe, "pretrained", inputs, files, commit=repository.commit)
    if own_way := model.workload.describe:
        described: Description = resolve_name(own_way)(task, found, repository, config, out)
        return described
    if architecture.can_generate():
        found.notes.append("this is one forward pass, not a generation; `generate` measures that")
    return describe_module(task, found)


def _transformer_inputs(architecture: Any, config: Any) -> list[DeclaredInput]:
    def tokens(name: str, length: str = "sequence_length") -> DeclaredInput:
        return DeclaredInput(name=name, dtype="int64", shape=["batch", length])

    def signal(*axes: Axis) -> DeclaredInput:
        return DeclaredInput(name=main, dtype="float32", shape=["batch", *axes], fill="normal")

    main = architecture.main_input_name
    if main == "input_ids":
        inputs = [tokens("input_ids"), tokens("attention_mask")]
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs.append(tokens("token_type_ids"))
    elif main == "pixel_values":
        vision = getattr(config, "encoder", config)
        size = getattr(vision, "image_size", ["height", "width"])
        sides = [size, size] if isinstance(size, int) else size
        inputs = [signal(getattr(vision, "num_channels", 3), *sides)]
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = [signal(config.num_mel_bins, 2 * config.max_source_positions)]
    elif main == "input_values":
        inputs = [signal("samples")]
    else:
        return []
    if getattr(config, "is_encoder_decoder", False):
        inputs.append(tokens("decoder_input_ids", "decoder_length"))
    return inputs
