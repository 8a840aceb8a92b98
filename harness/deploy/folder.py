"""Write the files that a deployment runs with, and have it check itself."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.build.examples import example_rows, key_of
from harness.build.exporter import made_files
from harness.build.workers import start_script
from harness.data.media import arrays
from harness.deploy.deployment import Deployment
from harness.deploy.script import inputs_file, sample_layout, write_code
from harness.protocol.job import Job
from harness.protocol.tensors import Array
from harness.shipped.check import CHECK_FILE
from harness.system.processes.process import Launcher
from harness.worker import tensors


def write_folder(out: Path, deployment: Deployment, copies_model: bool = True) -> None:
    """Write all that `run.py` and `serve.py` need. For a trial, the model stays where it is."""
    column = deployment.column
    job = Job.from_data(out, column.job(deployment.cell))
    out.mkdir(parents=True, exist_ok=True)
    write_code(out, deployment, _with_copied_model(out, deployment, job) if copies_model else job)
    for number, group in enumerate(job.groups):
        np.savez(out / inputs_file(number), *map(_array, group))
    if preprocessing := column.answering.preprocessing:
        (out / "preprocessor").mkdir()
        for tensor in column.answering.files:
            _copy_file(tensor.file, out / "preprocessor" / tensor.name)
        labels = [names[0] for names in preprocessing.classes]
        (out / "labels.json").write_text(json.dumps(labels, indent=0), encoding="ascii")
    (out / CHECK_FILE).write_text(json.dumps(_check_data(deployment, job)), encoding="ascii")


def run_check(folder: Path, python: Launcher, timeout: float) -> None:
    """Run `run.py --check`, and store its answers for later checks. Raise CellError if it fails."""
    with start_script(python, timeout, folder / "run.py", "--record") as script:
        script.phase = "deployment"
        script.wait_for("ended")


def has_stored_outputs(deployment: Deployment) -> bool:
    return key_of(deployment.column.groups[0].inputs) in deployment.sketches


def requests_of(deployment: Deployment, job: Job) -> list[dict[str, Any]]:
    """List real samples as a server takes them. Without data, they are the timed inputs."""
    if requests := deployment.column.answering.requests:
        return [json.loads(line) for line in requests.file.file.read_bytes().splitlines()]
    layout = sample_layout(deployment, job)
    filled = [name for name in layout["axes"] if name not in layout["constants"]]
    if deployment.column.workload.uses_decoder or not filled:
        return []
    row = 0 if layout["has_batch_axis"] else ...
    samples = [{t["name"]: _array(t)[row] for t in g if t["name"] in filled} for g in job.groups]
    return [
        {"input": arrays.as_request(sample), "size": sum(map(np.size, sample.values()))}
        for sample in samples
    ]


def _check_data(deployment: Deployment, job: Job) -> dict[str, Any]:
    column, sketches = deployment.column, deployment.sketches
    samples = [
        {"input": request["input"], "outputs": [sketches.get(key_of(row)) for row in rows]}
        for request, rows in zip(
            requests_of(deployment, job), example_rows(column) or [[]], strict=False
        )
    ]
    return {
        "id": deployment.id,
        "tolerance": deployment.tolerance,
        "batch": column.groups[0].info.items,
        "outputs": sketches.get(key_of(column.groups[0].inputs)),
        "samples": samples if sketches or not column.random else [],
    }


def _with_copied_model(out: Path, deployment: Deployment, job: Job) -> Job:
    column, recipe = deployment.column, job.model.recipe

    def copied(path: str | None, beside: Sequence[Path] = ()) -> str:
        return _copy(Path(path), beside, column.model_files, out) if path else ""

    (out / "model").mkdir()
    moved = recipe and replace(
        recipe,
        path=copied(recipe.path, column.answering.source_files),
        weights=copied(recipe.weights),
    )
    return replace(job, model=replace(job.model, path=copied(job.model.path), recipe=moved))


def _copy(path: Path, beside: Sequence[Path], model_files: Sequence[Path], out: Path) -> str:
    """Copy a file or a model's folder with the files that belong to it. Returns its new name."""
    folders = [entry if entry.is_dir() else entry.parent for entry in (path, *beside)]
    home = Path(os.path.commonpath(folders))
    if path.is_dir() or path in model_files:
        files = [file for file in model_files if file.is_relative_to(home)]
    else:
        files = made_files(home)
    for file in files:
        _copy_file(file, out / "model" / file.relative_to(home))
    return ("model" / path.relative_to(home)).as_posix()


def _copy_file(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, to)


def _array(tensor: dict[str, Any]) -> Array:
    """Load a tensor. Strings get a string dtype, since `np.load` reads no object arrays."""
    array = tensors.read(tensor)
    return array.astype(str) if tensor["dtype"] == "string" else array
