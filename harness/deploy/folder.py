"""Write a picked cell out: its model, pinned requirements, inputs and a script."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.deploy.rebuild import Deployment
from harness.deploy.requirements import write_requirements
from harness.deploy.script import inputs_file, script
from harness.orchestrator.preparing.exporter import made_files
from harness.protocol.tensors import Array
from harness.results.cells import Cell, Results
from harness.worker import tensors


def write_deployment(out: Path, results: Results, cell: Cell, deployment: Deployment) -> list[str]:
    """Returns the ways in which the script differs from the measurement."""
    workload, settings = results.workload_of(cell), results.run_of(cell).settings
    assert workload is not None
    job, recipe = deployment.job, deployment.job.model.recipe

    def copied(path: str | None, beside: Sequence[Path] = ()) -> str:
        return _copy(Path(path), beside, deployment.model_files, out) if path else ""

    (out / "model").mkdir(parents=True)
    moved = recipe and replace(
        recipe, path=copied(recipe.path, deployment.listed_files), weights=copied(recipe.weights)
    )
    job = replace(job, model=replace(job.model, path=copied(job.model.path), recipe=moved))
    text = script(replace(deployment, job=job), cell, settings, workload.groups)
    (out / "run.py").write_text(text, encoding="utf-8")
    if data := deployment.data:
        shutil.copytree(data.folder / "preprocessor", out / "preprocessor")
        labels = [names[0] for names in data.dataset.preprocessing.classes]
        (out / "labels.json").write_text(json.dumps(labels, indent=0), encoding="ascii")
    if deployment.prompting:
        shutil.copytree(deployment.prompting[1] / "preprocessor", out / "preprocessor")
    for number, group in enumerate(job.groups):
        np.savez(out / inputs_file(number), *map(_array, group))
    write_requirements(out, cell, deployment)
    differences = {
        f"the script is Python, and the cell ran from {cell.spec.host}": cell.spec.host != "python",
        "the script's time includes the I/O that `inference_only` left out": job.inference_only,
        "add whatever the preprocessor imports": data
        and data.dataset.preprocessing.kind == "function",
        "add the libraries that the factory imports to requirements.txt": recipe
        and recipe.kind == "python",
    }
    return [text for text, applies in differences.items() if applies]


def _copy(path: Path, beside: Sequence[Path], model_files: Sequence[Path], out: Path) -> str:
    """Copy a file or a model's folder with the files that belong to it. Returns its new name."""
    folders = [each if each.is_dir() else each.parent for each in (path, *beside)]
    home = Path(os.path.commonpath(folders))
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
