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
from harness.formats.inspection import check_present, float_precision
from harness.formats.torch import modules, tracing, weights
from harness.formats.torch.checkpoints import some
from harness.matrix.axes import DeclaredInput
from harness.matrix.models import InputSpec, ModelSpec
from harness.protocol.containers import leaves
from harness.protocol.failures import InvalidError, UnsupportedError
from harness.protocol.job import Recipe
from harness.system.reads import Reads, in_view

_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass
class FoundModule:
    """What a source knows about its model before the model is built."""

    recipe: Recipe
    weights: str  # a description, for reports
    inputs: list[DeclaredInput] = field(default_factory=list)  # the defaults
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    training: bool = False
    commit: str | None = None


def describe_module(task: Describe, source: FoundModule) -> Description:
    """Build and describe the PyTorch module that a source has located."""
    model, recipe = task.model, replace(source.recipe, seed=task.seed)
    if isinstance(model.weights, Path):
        recipe = replace(recipe, weights=str(model.weights))
        source = replace(source, weights=model.weights.name, files=[*source.files, model.weights])
    seeded = recipe.calibration_shape is not None
    reads = Reads(with_torch=True)
    watching = reads.watching if model.python else nullcontext
    with watching():
        build = modules.builder(recipe)
        module = build()
    tensors = _weights_and_buffers(module)
    precision = float_precision((str(t.dtype).removeprefix("torch."), t.numel()) for t in tensors)
    inputs = _inputs(model, source.inputs, _FLOATS[precision])
    if model.python or model.huggingface:
        recipe = replace(recipe, keywords=tuple(_keywords(module, [i.name for i in inputs])))

    state, repeatable, files = None, True, source.files
    if model.python:
        state = _state_digest(module)
        repeatable = _state_digest(build()) == state
    answers, notes, training = None, list(source.notes), source.training
    if unloaded := getattr(module, "unloaded_weights", None):
        source = replace(source, weights=f"partly random: {len(unloaded)} tensors were not loaded")
        notes.append(f"the checkpoint lacks these weights, or has other shapes: {some(unloaded)}")
    if not (model.torchvision or model.timm or model.generate):
        with watching():
            trace = tracing.trace_inputs(module, recipe, inputs, task)
        recipe = replace(recipe, writes_to_inputs=trace.writes_to_inputs, state=trace.state)
        training |= trace.training
        if trace.state:
            notes.append(f"every run starts from the first value of {some(trace.state)}")
        if trace.numbers:
            notes.append(f"outputs that are no tensors are not exported: {some(trace.numbers)}")
        answers = trace.answers if model.python else None
    data_files, fingerprint = [], None
    if model.python:
        files += [file for file in reads.modules() if file not in files]
        factory_files, others = _factory_files(model, reads)
        given = {spec.file for spec in model.inputs.values()}
        data_files = [file for file in factory_files if file not in files and file not in given]
        # These detect other influences, such as environment variables, and are never shared.
        fingerprint = [answers, re.sub("0x[0-9a-f]+", "", repr(module)), digests.of_files(others)]
        in_its_folder = Path.cwd() == model.python[0].parent
        from_folder = in_its_folder and reads.by_relative_path.intersection(factory_files)
        recipe = replace(recipe, in_own_folder=bool(from_folder))
    recipe = replace(recipe, bfloat16=any(item.dtype == "bfloat16" for item in inputs))

    portable = {"kind": recipe.kind, "name": recipe.name, "arguments": recipe.arguments}
    seeding = (task.seed, weights.RECIPE) if seeded else None
    identity = code_identity = digests.of_values(portable, seeding, digests.of_files(files), state)
    if data_files:
        identity = digests.of_values(code_identity, digests.of_files(data_files))
    notes += declarations.complete(inputs, model)
    if not repeatable:
        notes.append("the factory gave other weights each time, so one set was saved for all cells")
    if any("quantized" in type(layer).__module__ for layer in module.modules()):
        precision = "int8"
    tensors = _weights_and_buffers(module)
    return Description(
        inputs=inputs,
        precision=precision,
        content=digests.of_values(identity, fingerprint, recipe.keywords),
        identity=identity,
        code_identity=code_identity,
        weights=source.weights,
        random_weights=seeded or bool(unloaded),
        size_bytes=sum(t.numel() * t.element_size() for t in tensors),
        weight_count=sum(t.numel() for t in tensors if isinstance(t, torch.nn.Parameter)),
        files=files + data_files,
        recipe=recipe,
        needs_weights=seeded or not repeatable,
        training=training,
        commit=source.commit,
        notes=notes,
    )


def _weights_and_buffers(module: Any) -> list[Any]:
    """List the distinct weights and buffers, except those of uninitialised lazy layers."""
    entries = leaves([module.state_dict(keep_vars=True), list(module.buffers())])
    tensors = {id(item): item for _, item in entries if torch.is_tensor(item)}
    return [tensor for tensor in tensors.values() if not torch.nn.parameter.is_lazy(tensor)]


def _inputs(model: ModelSpec, defaults: list[DeclaredInput], floats: str) -> list[DeclaredInput]:
    inputs = {item.name: item for item in defaults}
    for name, spec in model.inputs.items():
        if name not in inputs and (model.python or (model.huggingface and spec.shape is not None)):
            inputs[name] = _input_from_settings(name, spec, floats)
        elif name in inputs and spec.shape and model.source != "pt2":
            same_rank = len(spec.shape) == len(inputs[name].shape or [])  # or it is refused later
            inputs[name].shape = list(spec.shape) if same_rank else inputs[name].shape
    if not inputs:
        problem = "this model needs its inputs' shapes: inputs: {x: {shape: [batch, 16]}}"
        raise InvalidError(problem, model.source)
    return list(inputs.values())


def _input_from_settings(name: str, spec: InputSpec, floats: str) -> DeclaredInput:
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
    """Return the trailing inputs that must be passed by keyword. The others are positional."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a traced module has no signature
        return []
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    ordered = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kinds = {p.kind for p in parameters}
    if not ordered and inspect.Parameter.VAR_KEYWORD in kinds and len(kinds) == 1:
        return names
    # An input is positional if it is already in position or its name is unknown.
    positional = 0
    while positional < len(names) and (
        names[positional] not in known
        or ordered[positional : positional + 1] == [names[positional]]
    ):
        positional += 1
    keywords = names[positional:]
    unknown = [name for name in names if name not in known]
    misplaced = set(keywords) & {*unknown, *ordered[:positional]}
    if misplaced or (positional > len(ordered) and inspect.Parameter.VAR_POSITIONAL not in kinds):
        problem = f"forward() has no parameter '{unknown[-1]}'; {suggest(unknown[-1], known)}"
        raise InvalidError(problem, "inputs", unknown[-1])
    for p in parameters:
        needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if needed and p.name not in (*ordered[:positional], *keywords):
            raise InvalidError(f"forward() also needs '{p.name}'; give its shape", "inputs")
    return keywords


def _state_digest(module: Any) -> str:
    digest = hashlib.sha256()
    for tensor in _weights_and_buffers(module):
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _factory_files(model: ModelSpec, reads: Reads) -> tuple[list[Path], list[Path]]:
    """Return a factory's data files, and the other files it opened, which may be secrets."""
    assert model.python
    listed = [
        file
        for path in model.files or []
        for file in ([f for f in path.rglob("*") if in_view(f, path)] if path.is_dir() else [path])
        if file.is_file() and "__pycache__" not in file.parts
    ]
    folder = model.python[0].parent
    data_files = {*listed, *(file for file in reads.data() if in_view(file, folder))}
    return sorted(data_files), [file for file in reads.data() if file not in data_files]


def describe_pt2(task: Describe, out: Path) -> Description:
    """Describe a program that `torch.export.save` wrote."""
    path = task.model.file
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
    return describe_module(task, source)


def _is_training(node: Any) -> bool:
    """Return whether a dropout or batch normalisation node was captured in training mode."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    arguments = dict(zip(names, node.args, strict=False))
    return bool(arguments.get("training") or (arguments.get("train") and arguments.get("p")))
