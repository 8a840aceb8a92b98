"""A workload's identity: equal where model, weights and the recipe of the inputs are, anywhere."""

from pathlib import Path

from harness.digests import by_content, digest, file_digest
from harness.orchestrator.preparing.describe import Described
from harness.orchestrator.preparing.exporter import Exporter
from harness.system.cache import folder_digests

FIRST_RELEASE = "0.1.0"


def identity_of(exporter: Exporter, model: Described, seed: int) -> str:
    """It equals the first release's wherever that gave the model the same inputs."""
    inputs = [each.model_dump(exclude={"declared"}) for each in model.shapes.inputs]
    for item, entry in zip(model.shapes.inputs, inputs, strict=True):
        entry["spec"]["images"] = item.declared.images_digest  # a stray file is no change
        if item.declared.length is not None and not item.spec.has_values:
            entry["length"] = item.declared.length
    recipe = [model.description.identity, exporter.by_content(inputs), model.shapes.groups, seed]
    return digest(recipe)


def first_release_identity(model: Described, seed: int) -> str:
    """It counted every file in a folder of images, and each size of image once."""
    inputs = [each.model_dump(exclude={"declared"}) for each in model.shapes.inputs]
    groups = model.shapes.groups
    if not model.spec.data_shapes:
        groups = [(dims, 1.0) for dims, _ in groups]
    return digest([model.description.identity, by_content(inputs, _whole), groups, seed])


def _whole(path: Path) -> object:
    return folder_digests(path) if path.is_dir() else file_digest(path)
