"""Load image models from torchvision and timm."""

import json
import re
from pathlib import Path
from typing import Any

from harness.build.requests import Describe, Description
from harness.errors import suggest
from harness.formats.torch.checkpoints import bare_key
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.modules import library
from harness.formats.torch.weights import checked_state
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec, split_revision
from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.protocol.job import Recipe
from harness.sources.hub import Repository

PRETRAINED = ("pretrained", "default")


def describe_torchvision(task: Describe, out: Path) -> Description:
    return describe_module(task, _find_torchvision(task.model))


def _find_torchvision(model: ModelSpec) -> FoundModule:
    models = library("torchvision").models
    name = str(model.torchvision).lower().replace("-", "_")
    classifiers, detectors = models.list_models(models), models.list_models(models.detection)
    known = [*classifiers, *models.list_models(models.segmentation), *detectors]
    if name not in known:
        problem = f"torchvision has no image model '{model.torchvision}'; {suggest(name, known)}"
        raise InvalidError(problem, "torchvision")
    side = 299 if name == "inception_v3" else 224
    arguments: dict[str, Any] = {}
    weights, seeded = "seeded random", not isinstance(model.weights, Path)
    if name not in classifiers:
        arguments["weights_backbone"] = None  # or it is downloaded
    if isinstance(model.weights, str) and model.weights.lower() != "random":
        published = _download_weights(models.get_model_weights(name), model.weights)
        arguments["weights"] = published.name
        weights, seeded = f"pretrained ({published.name})", False
        side = max(side, *published.meta.get("min_size", [side]))
    elif name in ("googlenet", "inception_v3"):
        arguments["init_weights"] = True
    if isinstance(model.weights, Path):
        classes = classes_in(model.weights)
        arguments |= classes if name in classifiers else {}
    image = picture(model, [3, side, side])
    if name in detectors:
        image.fill = "uniform"  # they normalise pixels themselves
    recipe = Recipe(
        "torchvision",
        name,
        arguments,
        calibration_shape=(3, side, side) if seeded else None,
        traced=name in detectors,  # torch.export spends many minutes on their loops
    )
    return FoundModule(recipe, weights, [image])


def _download_weights(choices: Any, wanted: str) -> Any:
    name = "DEFAULT" if wanted.lower() in PRETRAINED else wanted.upper()
    if name not in choices.__members__:
        hint = suggest(wanted, ["random", "pretrained", *(choice.name for choice in choices)])
        raise InvalidError(f"unknown weights '{wanted}'; {hint}", "weights")
    try:
        choices[name].get_state_dict(progress=False, check_hash=True, weights_only=True)
    except OSError as error:
        reason = f"cannot download torchvision's weights: {one_line(error)}"
        raise UnavailableError(reason, "connect, or give `weights` a file") from error
    return choices[name]


def describe_timm(task: Describe, out: Path) -> Description:
    return describe_module(task, _find_timm(task.model))


def _find_timm(model: ModelSpec) -> FoundModule:
    timm = library("timm")
    given = str(model.timm)
    given, revision = (given, None) if Path(given).is_absolute() else split_revision(given)
    name = given.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    choice = model.weights.lower() if isinstance(model.weights, str) else model.weights
    if isinstance(choice, str) and choice not in ("random", *PRETRAINED):
        raise InvalidError("expected pretrained, random or a file", "weights")
    pretrained, repository = choice is None or choice in PRETRAINED, name
    if not pretrained or not re.search(r"[/\\]", name):
        known = [*timm.list_models(), *timm.list_pretrained()]
        if name not in known:
            raise InvalidError(f"timm has no model '{name}'; {suggest(name, known)}", "timm")
        config = timm.get_pretrained_cfg(name)
        if not pretrained:
            size = list(config.input_size) if config else [3, 224, 224]
            if isinstance(choice, Path):
                recipe = Recipe("timm", name, classes_in(choice))
            else:
                recipe = Recipe("timm", name, {}, calibration_shape=tuple(size))
            return FoundModule(recipe, "seeded random", [picture(model, size)])
        if not config or not config.hf_hub_id:
            raise InvalidError(f"{name} has no published weights; add `weights: random`", "timm")
        repository = config.hf_hub_id
    source = Repository(f"{repository}@{revision}" if revision else repository, "timm")
    folder, files = source.weights()
    stored = json.loads(files[0].read_bytes())
    size = stored.get("pretrained_cfg", stored).get("input_size", [3, 224, 224])
    recipe = Recipe("timm", name, path=str(folder))
    return FoundModule(recipe, "pretrained", [picture(model, size)], files, commit=source.commit)


def classes_in(path: Path) -> dict[str, int]:
    """Read a fine-tuned classifier's number of classes from its last layer."""
    state = checked_state(path)
    heads = ("fc.", "head.", "heads.", "classifier.")
    layers = [key for key in state if bare_key(key).startswith(heads) and "weight" in key]
    return {"num_classes": len(state[max(layers)])} if layers else {}


def picture(model: ModelSpec, size: list[int]) -> DeclaredInput:
    """Declare an image model's one input, under the name that the matrix gives it."""
    name = next(iter(model.inputs)) if len(model.inputs) == 1 else "input"
    return DeclaredInput(name=name, dtype="float32", shape=["batch", *size], fill="normal")
