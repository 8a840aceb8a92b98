"""Describe a program that `torch.export.save` wrote."""

from pathlib import Path
from typing import Any

import torch

from harness.build.requests import Describe, Description
from harness.formats.files import check_present
from harness.formats.torch.describe import FoundModule, describe_module
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import ModelSpec
from harness.protocol.failures import InvalidError, UnsupportedError
from harness.protocol.job import Recipe


def describe(task: Describe, out: Path) -> Description:
    return describe_module(task, _find(task.model))


def _find(model: ModelSpec) -> FoundModule:
    path = model.file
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
    recipe = Recipe("pt2", path=str(path), keywords=tuple(keywords))
    source = FoundModule(recipe, path.name, inputs, [path])
    if any(map(_is_training, program.graph.nodes)):
        source.training = True
        source.notes.append(f"{path.name} was saved in training mode; call eval() before exporting")
    return source


def _is_training(node: Any) -> bool:
    """Return whether a dropout or batch normalisation node was captured in training mode."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    arguments = dict(zip(names, node.args, strict=False))
    return bool(arguments.get("training") or (arguments.get("train") and arguments.get("p")))
