"""A workload's identity: equal where model, weights and the recipe of the inputs are, anywhere."""

from dataclasses import asdict
from pathlib import Path

from harness.digests import by_content, digest, file_digest
from harness.matrix.models import ModelSpec
from harness.matrix.shapes import Shapes
from harness.orchestrator.preparing.exporter import Exporter
from harness.system.cache import folder_digests
from harness.tasks import Description

FIRST_RELEASE = "0.1.0"


def identity_of(exporter: Exporter, description: Description, shapes: Shapes, seed: int) -> str:
    """It equals the first release's wherever that gave the model the same inputs."""
    inputs = [each.model_dump(exclude={"declared"}) for each in shapes.inputs]
    for item, entry in zip(shapes.inputs, inputs, strict=True):
        entry["spec"]["images"] = item.declared.images_digest  # a stray file is no change
        if item.declared.length is not None and not item.spec.has_values:
            entry["length"] = item.declared.length
    recipe = [description.identity, exporter.by_content(inputs), shapes.groups, seed]
    return digest(recipe + ([asdict(description.generation)] if description.generation else []))


def first_release_identity(
    model: ModelSpec, description: Description, shapes: Shapes, seed: int
) -> str:
    """It counted every file among the images, each size of image once, and no factory's data."""
    inputs = [each.model_dump(exclude={"declared"}) for each in shapes.inputs]
    groups = shapes.groups
    if not model.data_shapes:
        groups = [(dims, 1.0) for dims, _ in groups]
    own = description.code_identity or description.identity
    return digest([own, by_content(inputs, _whole), groups, seed])


def _whole(path: Path) -> object:
    return folder_digests(path) if path.is_dir() else file_digest(path)
