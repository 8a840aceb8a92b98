"""timm's image models: by name, from the hub or from a folder."""

import json
import re
from pathlib import Path

from harness.build.requests import Describe, Description
from harness.errors import suggest
from harness.formats.torch.describe import FoundModule, describe_module
from harness.formats.torch.modules import library
from harness.matrix.models import ModelSpec, split_revision
from harness.protocol.failures import InvalidError
from harness.protocol.job import Recipe
from harness.sources.hub import Repository
from harness.sources.vision import PRETRAINED, classes_in, picture


def describe(task: Describe, out: Path) -> Description:
    return describe_module(task, _find(task.model))


def _find(model: ModelSpec) -> FoundModule:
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
