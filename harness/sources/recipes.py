"""For each PyTorch source: the recipe that builds it, and the inputs that it takes by default."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness.errors import suggest
from harness.formats.files import check_present
from harness.formats.torch.modules import library, read_weights
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError, UnavailableError, UnsupportedError, one_line
from harness.sources import hub
from harness.tasks import Axis, DeclaredInput

_PRETRAINED = ("pretrained", "default")


@dataclass
class Recipe:
    source: dict[str, Any]  # what worker/modules.py builds from
    weights: str  # in words
    inputs: list[DeclaredInput] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def seeded(self) -> bool:
        return "calibration_shape" in self.source


def recipe(model: ModelSpec) -> Recipe:
    found = _SOURCES[model.source](model)
    found.source["kind"] = model.source
    if isinstance(model.weights, Path):
        found.source["weights"] = str(model.weights)
        found.weights = model.weights.name
        found.files.append(model.weights)
    return found


def _state(path: Path) -> Any:
    check_present(path, "weights")
    try:
        return read_weights(path)
    except Exception as error:
        problem = (
            f"{path.name} is neither safetensors nor a state dict (pickled objects are never "
            "loaded); write it with torch.save(model.state_dict(), path)"
        )
        raise InvalidError(problem, "weights") from error


def _classes(path: Path) -> dict[str, int]:
    """A fine-tuned classifier ends in a layer with a row for each of its own classes."""
    state = _state(path)
    heads = ("fc.", "head.", "heads.", "classifier.")
    layers = [
        key for key in state if key.removeprefix("module.").startswith(heads) and "weight" in key
    ]
    return {"num_classes": len(state[max(layers)])} if layers else {}


def _picture(model: ModelSpec, size: list[int]) -> DeclaredInput:
    name = next(iter(model.inputs)) if len(model.inputs) == 1 else "input"
    return DeclaredInput(name=name, dtype="float32", shape=["batch", *size], fill="normal")


def _torchvision(model: ModelSpec) -> Recipe:
    models = library("torchvision").models
    name = str(model.torchvision).lower().replace("-", "_")
    classifiers, detectors = models.list_models(models), models.list_models(models.detection)
    known = [*classifiers, *models.list_models(models.segmentation), *detectors]
    if name not in known:
        problem = f"torchvision has no image model '{model.torchvision}'; {suggest(name, known)}"
        raise InvalidError(problem, "torchvision")
    side = 299 if name == "inception_v3" else 224
    arguments: dict[str, Any] = {}
    found = Recipe({"name": name, "arguments": arguments}, "seeded random")
    if name not in classifiers:
        arguments["weights_backbone"] = None  # or it is downloaded
    if isinstance(model.weights, str) and model.weights.lower() != "random":
        weights = _published(models.get_model_weights(name), model.weights)
        arguments["weights"] = weights.name
        found.weights = f"pretrained ({weights.name})"
        side = max(side, *weights.meta.get("min_size", [side]))
    elif name in ("googlenet", "inception_v3"):
        arguments["init_weights"] = True
    if isinstance(model.weights, Path):
        classes = _classes(model.weights)
        arguments |= classes if name in classifiers else {}
    elif "weights" not in arguments:
        found.source["calibration_shape"] = [3, side, side]
    found.inputs = [_picture(model, [3, side, side])]
    if name in detectors:
        found.inputs[0].fill = "uniform"  # they normalise pixels themselves
        found.source["traced"] = True  # torch.export spends many minutes on their loops
    return found


def _published(choices: Any, wanted: str) -> Any:
    name = "DEFAULT" if wanted.lower() in _PRETRAINED else wanted.upper()
    if name not in choices.__members__:
        hint = suggest(wanted, ["random", "pretrained", *(choice.name for choice in choices)])
        raise InvalidError(f"unknown weights '{wanted}'; {hint}", "weights")
    try:
        choices[name].get_state_dict(progress=False, check_hash=True, weights_only=True)
    except OSError as error:
        reason = f"cannot download torchvision's weights: {one_line(error)}"
        raise UnavailableError(reason, "connect, or give `weights` a file") from error
    return choices[name]


def _python(model: ModelSpec) -> Recipe:
    assert model.python
    path, function = model.python
    if isinstance(model.weights, Path):
        _state(model.weights)
    elif model.weights:
        raise InvalidError("a factory makes its own weights, or takes them from a file", "weights")
    return Recipe({"path": str(path), "name": function}, "the factory's own", files=[path])


def _pt2(model: ModelSpec) -> Recipe:
    path = Path(str(model.pt2))
    check_present(path, "pt2")
    try:
        program = torch.export.load(path)
    except Exception as error:
        problem = f"{path.name} was not written by torch.export.save, or is cut short"
        raise InvalidError(problem, "pt2") from error
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names = list(program.graph_signature.user_inputs)
    positional, keywords = program.call_spec.in_spec.unflatten(names)
    if not all(
        isinstance(name, str) and torch.is_tensor(examples.get(name))
        for name in [*positional, *keywords.values()]
    ):
        raise UnsupportedError(f"{path.name} takes inputs that are not plain tensors")
    inputs = [
        DeclaredInput(
            name=name,
            dtype=str(examples[node].dtype).removeprefix("torch."),
            shape=[size if isinstance(size, int) else None for size in examples[node].shape],
        )
        for name, node in zip([*positional, *keywords], names, strict=True)
    ]
    found = Recipe({"path": str(path), "keywords": list(keywords)}, path.name, inputs, [path])
    if any(map(_is_training, program.graph.nodes)):
        found.notes.append(f"{path.name} was saved in training mode; call eval() before exporting")
    return found


def _is_training(node: Any) -> bool:
    """Whether dropout or batch normalisation was captured with its training switch on."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    arguments = dict(zip(names, node.args, strict=False))
    return bool(arguments.get("training") or (arguments.get("train") and arguments.get("p")))


def _timm(model: ModelSpec) -> Recipe:
    timm = library("timm")
    name = str(model.timm).removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    choice = model.weights.lower() if isinstance(model.weights, str) else model.weights
    if isinstance(choice, str) and choice not in ("random", *_PRETRAINED):
        raise InvalidError("expected pretrained, random or a file", "weights")
    pretrained, repository = choice is None or choice in _PRETRAINED, name
    if not pretrained or not re.search(r"[/\\]", name):
        known = [*timm.list_models(), *timm.list_pretrained()]
        if name not in known:
            raise InvalidError(f"timm has no model '{name}'; {suggest(name, known)}", "timm")
        config = timm.get_pretrained_cfg(name)
        if not pretrained:
            size = list(config.input_size) if config else [3, 224, 224]
            source: dict[str, Any] = {"name": name, "arguments": {}}
            if isinstance(choice, Path):
                source["arguments"] = _classes(choice)
            else:
                source["calibration_shape"] = size
            return Recipe(source, "seeded random", [_picture(model, size)])
        if not config or not config.hf_hub_id:
            raise InvalidError(f"{name} has no published weights; add `weights: random`", "timm")
        repository = config.hf_hub_id
    folder, files = hub.folder(repository, "timm")
    stored = json.loads(files[0].read_bytes())
    size = stored.get("pretrained_cfg", stored).get("input_size", [3, 224, 224])
    return Recipe({"name": name, "path": str(folder)}, "pretrained", [_picture(model, size)], files)


def _huggingface(model: ModelSpec) -> Recipe:
    transformers = library("transformers")
    folder, files = hub.folder(str(model.huggingface), "huggingface")
    text = files[0].read_text(encoding="utf-8")
    built_in = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    stored = json.loads(text)
    names = [*(stored.get("architectures") or []), built_in.get(stored.get("model_type"))]
    name = next((n for n in names if isinstance(n, str) and hasattr(transformers, n)), None)
    names_a_kernel = re.search(r'_implementation\w*"\s*:\s*"[^"]*/', text)
    if name is None or names_a_kernel:
        reason = f"{model.huggingface} needs code from its repository, which is never run"
        raise UnsupportedError(reason, "build it in a `python:` factory")
    architecture = getattr(transformers, name)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    accepted = inspect.signature(architecture.forward).parameters
    inputs = [item for item in _transformer_inputs(architecture, config) if item.name in accepted]
    return Recipe({"name": name, "path": str(folder)}, "pretrained", inputs, files)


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


_SOURCES: dict[str, Callable[[ModelSpec], Recipe]] = {
    "torchvision": _torchvision,
    "python": _python,
    "pt2": _pt2,
    "timm": _timm,
    "huggingface": _huggingface,
}
