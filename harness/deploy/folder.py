"""Write a picked cell out: its model, pinned requirements, inputs and a script."""

import re
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from harness import registry
from harness.deploy.rebuild import Deployment
from harness.deploy.script import inputs_file, script
from harness.orchestrator.preparing.exporter import made_files
from harness.protocol.job import Recipe
from harness.protocol.tensors import Array
from harness.results.cells import Cell, Results
from harness.worker import tensors

_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "huggingface": "transformers"}


def write_deployment(out: Path, results: Results, cell: Cell, deployment: Deployment) -> list[str]:
    """Returns the ways in which the script differs from the measurement."""
    workload, settings = results.workload_of(cell), results.run_of(cell).settings
    assert workload is not None
    job, recipe = deployment.job, deployment.job.model.recipe

    def copied(path: str | None) -> str:
        return _copy(Path(path), deployment.model_files, out) if path else ""

    (out / "model").mkdir(parents=True)
    moved = recipe and replace(recipe, path=copied(recipe.path), weights=copied(recipe.weights))
    job = replace(job, model=replace(job.model, path=copied(job.model.path), recipe=moved))
    (out / "run.py").write_text(script(job, cell, settings, workload.groups), encoding="utf-8")
    for number, group in enumerate(job.groups):
        np.savez(out / inputs_file(number), *map(_array, group))
    (out / "requirements.txt").write_text("\n".join(_requirements(cell, recipe)) + "\n", "utf-8")
    differences = {
        f"the script is Python, and the cell ran from {cell.spec.host}": cell.spec.host != "python",
        "the script's time includes the I/O that `inference_only` left out": job.inference_only,
        "add whatever the factory imports or reads": recipe and recipe.kind == "python",
    }
    return [text for text, applies in differences.items() if applies]


def _copy(path: Path, model_files: list[Path], out: Path) -> str:
    """Copy a file or a model's folder with the files that belong to it. Returns its new name."""
    home = path if path.is_dir() else path.parent
    if path.is_dir() or path in model_files:
        files = [file for file in model_files if file.is_relative_to(home)]
    else:
        files = made_files(home)
    for file in files:
        copied = out / "model" / file.relative_to(home)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copied)
    return ("model" / path.relative_to(home)).as_posix()


def _array(tensor: dict[str, Any]) -> Array:
    """Strings get a type of their own, since `np.load` reads no objects."""
    array = tensors.read(tensor)
    return array.astype(str) if tensor["dtype"] == "string" else array


def _requirements(cell: Cell, recipe: Recipe | None) -> list[str]:
    spec, kind = cell.spec, cell.spec.device.partition(":")[0]
    version = (cell.actual.version or spec.version or "").partition("+")[0]
    named = {re.split(r"[^\w.-]", package)[0].lower(): package for package in spec.packages}
    requirement = registry.runtime(spec.runtime).requirement(kind, version, list(named))
    runtime, libraries = requirement.partition("[")[0], ["numpy"]
    if recipe and recipe.kind in _LIBRARIES:
        libraries.append(_LIBRARIES[recipe.kind])
    if recipe and str(recipe.weights).lower().endswith(".safetensors"):
        libraries.append("safetensors")
    # Other libraries' versions are not on record, but are known where this environment measured.
    here = not named and _installed(runtime) == version
    pinned = {name: f"{name}=={_installed(name)}" if here else name for name in libraries}
    return list((pinned | named | {runtime: f"{requirement}=={version}"}).values())


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
