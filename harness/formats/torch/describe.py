"""Describe a PyTorch model: build it, work out how it is called, and identify it."""

import hashlib
import inspect
import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from harness import digests
from harness.build.requests import Describe, Description
from harness.data import declarations
from harness.data import values as data
from harness.errors import suggest
from harness.formats.graphs import float_precision
from harness.formats.torch import modules, tracing, weights
from harness.formats.torch.checkpoints import some
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import InputSpec, ModelSpec
from harness.protocol.containers import leaves
from harness.protocol.failures import InvalidError
from harness.protocol.job import Recipe
from harness.system.reads import Reads, in_view

_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass
class FoundModule:
    """What a source tells of its model before that is built."""

    recipe: Recipe
    weights: str  # in words
    inputs: list[DeclaredInput] = field(default_factory=list)  # that it takes by default
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    training: bool = False
    commit: str | None = None


def describe_module(task: Describe, found: FoundModule) -> Description:
    """The last step of every source that gives a PyTorch module."""
    model, recipe = task.model, replace(found.recipe, seed=task.seed)
    if isinstance(model.weights, Path):
        recipe = replace(recipe, weights=str(model.weights))
        found = replace(found, weights=model.weights.name, files=[*found.files, model.weights])
    seeded = recipe.calibration_shape is not None
    reads = Reads(with_torch=True)
    watching = reads.watching if model.python else nullcontext
    with watching():
        build = modules.builder(recipe)
        module = build()
    sizes = [
        (str(tensor.dtype).removeprefix("torch."), tensor.numel()) for tensor in _stored(module)
    ]
    precision = float_precision(sizes)
    inputs = _inputs(model, found.inputs, _FLOATS[precision])
    if model.python or model.huggingface:
        recipe = replace(recipe, keywords=tuple(_keywords(module, [i.name for i in inputs])))

    state, repeatable, files = None, True, found.files
    if model.python:
        state = _state_digest(module)
        repeatable = _state_digest(build()) == state
    answers, notes, training = None, list(found.notes), found.training
    if unloaded := getattr(module, "unloaded_weights", None):
        found = replace(found, weights=f"partly random: {len(unloaded)} tensors were not loaded")
        notes.append(f"the checkpoint lacks these weights, or has other shapes: {some(unloaded)}")
    if not (model.torchvision or model.timm or model.generate):
        with watching():
            seen = tracing.trace_inputs(module, recipe, inputs, task)
        recipe = replace(recipe, writes_to_inputs=seen.writes_to_inputs, state=seen.state)
        training |= seen.training
        if seen.state:
            notes.append(f"every run starts from the first value of {some(seen.state)}")
        if seen.numbers:
            notes.append(f"outputs that are no tensors are not exported: {some(seen.numbers)}")
        answers = seen.answers if model.python else None
    data_files, unseen = [], None
    if model.python:
        files += [file for file in reads.modules() if file not in files]
        own, others = _factory_files(model, reads)
        given = {spec.file for spec in model.inputs.values()}
        data_files = [file for file in own if file not in files and file not in given]
        # These show what else shapes the model, such as a variable. They stay on this machine.
        unseen = [answers, re.sub("0x[0-9a-f]+", "", repr(module)), digests.of_files(others)]
        from_folder = Path.cwd() == model.python[0].parent and reads.by_relative_path & {*own}
        recipe = replace(recipe, in_own_folder=bool(from_folder))
    recipe = replace(recipe, bfloat16=any(item.dtype == "bfloat16" for item in inputs))

    portable = {"kind": recipe.kind, "name": recipe.name, "arguments": recipe.arguments}
    seeding = (task.seed, weights.RECIPE) if seeded else None
    identity = of_code = digests.of_values(portable, seeding, digests.of_files(files), state)
    if data_files:
        identity = digests.of_values(of_code, digests.of_files(data_files))
    notes += declarations.complete(inputs, model)
    if not repeatable:
        notes.append("the factory gave other weights each time, so one set was saved for all cells")
    if any("quantized" in type(layer).__module__ for layer in module.modules()):
        precision = "int8"
    return Description(
        inputs=inputs,
        precision=precision,
        content=digests.of_values(identity, unseen, recipe.keywords),
        identity=identity,
        code_identity=of_code,
        weights=found.weights,
        random_weights=seeded or bool(unloaded),
        size_bytes=sum(tensor.numel() * tensor.element_size() for tensor in _stored(module)),
        files=files + data_files,
        recipe=recipe,
        needs_weights=seeded or not repeatable,
        training=training,
        commit=found.commit,
        notes=notes,
    )


def _stored(module: Any) -> list[Any]:
    """Weights and buffers, each once. A lazy layer has none before its first call."""
    found = leaves([module.state_dict(keep_vars=True), list(module.buffers())])
    tensors = {id(item): item for _, item in found if torch.is_tensor(item)}
    return [tensor for tensor in tensors.values() if not torch.nn.parameter.is_lazy(tensor)]


def _inputs(model: ModelSpec, defaults: list[DeclaredInput], floats: str) -> list[DeclaredInput]:
    inputs = {item.name: item for item in defaults}
    for name, spec in model.inputs.items():
        if name not in inputs and (model.python or (model.huggingface and spec.shape is not None)):
            inputs[name] = _from_settings(name, spec, floats)
        elif name in inputs and spec.shape and model.source != "pt2":
            same_rank = len(spec.shape) == len(inputs[name].shape or [])  # or it is refused later
            inputs[name].shape = list(spec.shape) if same_rank else inputs[name].shape
    if not inputs:
        problem = "this model needs its inputs' shapes: inputs: {x: {shape: [batch, 16]}}"
        raise InvalidError(problem, model.source)
    return list(inputs.values())


def _from_settings(name: str, spec: InputSpec, floats: str) -> DeclaredInput:
    given = data.given(name, spec)
    dtype: str = spec.dtype or floats
    if not spec.dtype and given is not None and data.kind(given.dtype) != "float":
        is_filler = not spec.file and not given.ndim and spec.shape  # `value: 1` for a tensor
        if not is_filler or data.kind(given.dtype) == "bool":
            dtype = "string" if data.kind(given.dtype) == "string" else given.dtype.name
    if dtype == "string":
        raise InvalidError("a PyTorch model takes no strings", "inputs", name)
    declared = DeclaredInput(name=name, dtype=dtype, shape=None)
    if spec.shape is not None:
        declared.shape = list(spec.shape)
    elif given is not None:
        declared.shape = ["batch", *given.shape[1:]] if spec.file and given.ndim else [*given.shape]
    return declared


def _keywords(module: Any, names: list[str]) -> list[str]:
    """The last inputs, which go by name. Those before them go in order."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a traced module has no signature
        return []
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    ordered = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kinds = {p.kind for p in parameters}
    if not ordered and inspect.Parameter.VAR_KEYWORD in kinds and len(kinds) == 1:
        return names
    # Whatever already stands in its own place needs no name, and a name unknown has only its place.
    placed = 0
    while placed < len(names) and (
        names[placed] not in known or ordered[placed : placed + 1] == [names[placed]]
    ):
        placed += 1
    keywords = names[placed:]
    unknown = [name for name in names if name not in known]
    misplaced = set(keywords) & {*unknown, *ordered[:placed]}
    if misplaced or (placed > len(ordered) and inspect.Parameter.VAR_POSITIONAL not in kinds):
        problem = f"forward() has no parameter '{unknown[-1]}'; {suggest(unknown[-1], known)}"
        raise InvalidError(problem, "inputs", unknown[-1])
    for p in parameters:
        needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if needed and p.name not in (*ordered[:placed], *keywords):
            raise InvalidError(f"forward() also needs '{p.name}'; give its shape", "inputs")
    return keywords


def _state_digest(module: Any) -> str:
    digest = hashlib.sha256()
    for tensor in _stored(module):
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _factory_files(model: ModelSpec, reads: Reads) -> tuple[list[Path], list[Path]]:
    """The data that belongs to a factory, and what else it opened, which may be a secret."""
    assert model.python
    listed = [
        file
        for path in model.files or []
        for file in ([f for f in path.rglob("*") if in_view(f, path)] if path.is_dir() else [path])
        if file.is_file() and "__pycache__" not in file.parts
    ]
    own = {*listed, *(file for file in reads.data() if in_view(file, model.python[0].parent))}
    return sorted(own), [file for file in reads.data() if file not in own]
