"""torchvision's image models, by name."""

from pathlib import Path
from typing import Any

from harness.build.requests import Describe, Description
from harness.errors import suggest
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.modules import library
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.protocol.job import Recipe
from harness.sources.vision import PRETRAINED, classes_in, picture


def describe(task: Describe, out: Path) -> Description:
    return describe_module(task, _find(task.model))


def _find(model: ModelSpec) -> FoundModule:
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
