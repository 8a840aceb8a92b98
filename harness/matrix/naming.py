"""Build the matrix for a model that is named on the command line."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness import registry
from harness.errors import BadInputError
from harness.matrix.models import SUFFIXES, ModelSpec, exported_file
from harness.matrix.targets import parse_shorthand

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")


def is_matrix_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".json")


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, *_CHECKPOINTS) and not path.is_dir()


def one_model(source: Path) -> dict[str, Any] | None:
    """Build the matrix for one model, or return None if `source` does not name a model."""
    entry = _entry(source)
    return entry and {"models": [entry], **usual_targets(entry)}


def old_and_new(old: Path, new: Path) -> dict[str, Any]:
    """Build the matrix that compares two model files on the targets that run both."""
    names = (old.name, new.name) if old.name.lower() != new.name.lower() else ("old", "new")
    entries = [
        {"name": name, **(_entry(path) or {})} for name, path in zip(names, (old, new), strict=True)
    ]
    first, second = (usual_targets(entry)["targets"] for entry in entries)
    if not (shared := [target for target in first if target in second]):
        raise BadInputError(f"no runtime loads both {old.name} and {new.name}")
    return {"models": entries, "targets": shared}


def usual_targets(entry: object) -> dict[str, list[str]]:
    """Choose the default targets that can run a model file, or else any runtime that can."""
    if isinstance(entry, str | Path):
        entry = {SUFFIXES.get(Path(entry).suffix.lower()): entry}
    keys = [key for key in SUFFIXES.values() if isinstance(entry, Mapping) and key in entry]
    if not keys:
        return {}
    model: Any = ModelSpec.model_construct(None, **{keys[0]: Path()})
    capable = {name: spec for name, spec in registry.runtimes().items() if model.format_for(spec)}
    targets = [
        name for name in registry.DEFAULT_TARGETS if parse_shorthand(name)["runtime"] in capable
    ]
    others = [f"{n}-{runtime.devices[0]}" for n, runtime in capable.items() if runtime.backend]
    return {"targets": targets or others}


def _entry(source: Path) -> dict[str, str] | None:
    text, suffix = source.as_posix(), source.suffix.lower()
    if suffix in SUFFIXES:
        return {SUFFIXES[suffix]: str(source)}
    if suffix in _CHECKPOINTS:
        raise BadInputError(
            f"{source.name} is a checkpoint, which holds weights and not the model's code; name "
            f"its class in a matrix: models: [{{python: 'net.py:Net', weights: {source.name}, "
            "inputs: {x: [batch, 3, 224, 224]}}], or for a torchvision model: "
            f"models: [{{torchvision: resnet50, weights: {source.name}}}]"
        )
    if ".py:" in text:
        return {"python": text}
    if (source / "config.json").is_file():
        if file := exported_file(source):
            return {"name": source.resolve().name, SUFFIXES[file.suffix]: str(file)}
        return {"huggingface": str(source.absolute())}
    if text.startswith("timm/") and not source.exists():
        return {"timm": text.removeprefix("timm/")}
    # A mistyped file is far likelier than a model whose name ends like one.
    in_a_folder = len(source.parts) > 1 and source.parent.is_dir()
    if source.exists() or in_a_folder or re.fullmatch(r"\.[a-z]{1,5}", suffix):
        return None
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", text):
        return {"huggingface": text}
    if re.fullmatch(r"\w+\.[\w-]+", text):
        return {"timm": text}
    return {"torchvision": text} if text.isidentifier() else None
