"""Write each winner's deployment: its model, pinned requirements, inputs and a script."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from harness import registry
from harness.build.exporter import made_files
from harness.build.models import Described, Models
from harness.deploy.rebuild import Deployment, rebuild
from harness.deploy.script import inputs_file, script
from harness.errors import BadInputError
from harness.protocol.tensors import Array
from harness.results import journal
from harness.results.cells import Cell, Results
from harness.results.journal import replay
from harness.system.progress import Progress
from harness.worker import tensors

_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "huggingface": "transformers"}


def deploy_winners(
    folders: list[Path],
    results: Results,
    winners: list[Cell],
    out: Path,
    one_each: bool,
    progress: Progress,
    models: Models | None = None,
) -> None:
    """Write the winners' deployments, each in a subfolder of `out` if `one_each` is set.

    `models` are those that this command has read already.
    """
    existed = out.exists()
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise BadInputError(f"{out}: is not empty; give --out a new folder")
    # The journal has a cell's names as its matrix had them; results may have numbered them.
    origins = {
        trial.id: (folder, run, trial)
        for folder in folders
        for run in replay(journal.read(folder))
        for cell in run.cells.values()
        for trial in cell.trials.values()
    }
    try:
        for cell in winners:
            place = _new_folder(out, results, cell) if one_each else out
            known = (models or {}).get(cell.model)
            model = known if isinstance(known, Described) else None
            deployment = rebuild(*origins[cell.trials[-1].id], progress, model)
            cautions = write_deployment(place, results, cell, deployment)
            for line in (f"wrote {place / 'run.py'}, with its model and requirements", *cautions):
                progress.notice(line)
    except BaseException as error:
        shutil.rmtree(out, ignore_errors=True)
        if existed:
            out.mkdir(exist_ok=True)
        if isinstance(error, OSError):
            raise BadInputError(f"{out}: cannot write there: {error.strerror}") from None
        raise


def _new_folder(out: Path, results: Results, cell: Cell) -> Path:
    machine = f"-{results.machine_of(cell).name}" if len(results.machines) > 1 else ""
    name = re.sub(r"[^\w-]+", "_", cell.model + machine)[:60]
    while (out / name).exists():
        name += "_"
    return out / name


def write_deployment(out: Path, results: Results, cell: Cell, deployment: Deployment) -> list[str]:
    """Write one deployment, and list the ways in which its script differs from the measurement."""
    workload = results.workload_of(cell)
    assert workload is not None
    job, recipe = deployment.job, deployment.job.model.recipe

    def copied(path: str | None, beside: Sequence[Path] = ()) -> str:
        return _copy(Path(path), beside, deployment.column.model_files, out) if path else ""

    (out / "model").mkdir(parents=True)
    moved = recipe and replace(
        recipe,
        path=copied(recipe.path, deployment.model.spec.files or []),
        weights=copied(recipe.weights),
    )
    job = replace(job, model=replace(job.model, path=copied(job.model.path), recipe=moved))
    text = script(replace(deployment, job=job), cell, workload.groups)
    (out / "run.py").write_text(text, encoding="utf-8")
    plan, files = deployment.preprocessing or (None, None)
    if plan and files:
        shutil.copytree(files, out / "preprocessor")
        labels = [names[0] for names in plan.classes]
        (out / "labels.json").write_text(json.dumps(labels, indent=0), encoding="ascii")
    for number, group in enumerate(job.groups):
        np.savez(out / inputs_file(number), *map(_array, group))
    write_requirements(out, cell, deployment)
    differences = {
        f"the script is Python, and the cell ran from {cell.spec.host}": cell.spec.host != "python",
        "the script's time includes the I/O that `inference_only` left out": job.inference_only,
        "add whatever the preprocessor imports": plan and plan.kind == "function",
        "add the libraries that the factory imports to requirements.txt": recipe
        and recipe.kind == "python",
    }
    return [text for text, applies in differences.items() if applies]


def _copy(path: Path, beside: Sequence[Path], model_files: Sequence[Path], out: Path) -> str:
    """Copy a file or a model's folder with the files that belong to it. Returns its new name."""
    folders = [entry if entry.is_dir() else entry.parent for entry in (path, *beside)]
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
    """Load a tensor. Strings get a string dtype, since `np.load` reads no object arrays."""
    array = tensors.read(tensor)
    return array.astype(str) if tensor["dtype"] == "string" else array


def write_requirements(out: Path, cell: Cell, deployment: Deployment) -> None:
    spec, recipe = cell.spec, deployment.job.model.recipe
    version = cell.actual.version or spec.version or ""
    version = version if deployment.index else version.partition("+")[0]  # PyPI has no such builds
    named = {_name(package): _carried(package, out) for package in deployment.packages}
    kind = spec.device.partition(":")[0]
    requirement = registry.runtime(spec.runtime).requirement(kind, version, list(named))
    runtime, libraries = requirement.partition("[")[0], ["numpy"]
    if recipe and recipe.kind in _LIBRARIES:
        libraries.append(_LIBRARIES[recipe.kind])
    if recipe and str(recipe.weights).lower().endswith(".safetensors"):
        libraries.append("safetensors")
    if any(file.name == "module.pickle" for file in deployment.column.model_files):
        libraries += ["cloudpickle"] if recipe else []
    # Other libraries' versions are not on record, but are known where this environment measured.
    here = not named and _installed(runtime) == version
    lines = {name: f"{name}=={_installed(name)}" if here else name for name in libraries}
    # The script's preprocessing is a copy of ours, whichever environment ran the model.
    for name in deployment.preprocessing[0].libraries if deployment.preprocessing else []:
        lines[name] = f"{name}=={ours}" if (ours := _installed(name)) else name
    lines |= named
    lines = {
        _name(package): package for package in registry.runtime(spec.runtime).deploy_packages
    } | lines
    archives = {_name(package) for package in deployment.packages if isinstance(package, Path)}
    if runtime not in archives and "://" not in named.get(runtime, ""):
        lines[runtime] = f"{requirement}=={version}"
    options = ["# Install from this folder, which the paths are relative to."] if archives else []
    options += [f"--extra-index-url {deployment.index}"] if deployment.index else []
    (out / "requirements.txt").write_text("\n".join([*options, *lines.values(), ""]), "utf-8")


def _name(package: str | Path) -> str:
    if isinstance(package, Path) or re.match(r"[\w+]+://", package):
        package = re.split(r"-\d", Path(package).name)[0]
    return re.split(r"[^\w.-]", package)[0].lower().replace("_", "-")


def _carried(package: str | Path, out: Path) -> str:
    if isinstance(package, str):
        return package
    if not package.is_file():
        raise BadInputError(f"{package}: the target's package is gone; put it back")
    (out / "wheels").mkdir(exist_ok=True)
    shutil.copyfile(package, out / "wheels" / package.name)
    return f"./wheels/{package.name}"


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
