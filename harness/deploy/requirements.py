"""Write a deployment's `requirements.txt`: the smallest wheels that run and serve it."""

import re
import shutil
from importlib import metadata
from pathlib import Path

from harness import registry
from harness.deploy.deployment import Deployment
from harness.errors import BadInputError
from harness.results.cells import Cell

_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "huggingface": "transformers"}
_SERVER = ("litserve", "fastapi", "uvicorn")
_FOR_CPU = "# On Linux, `uv pip install --torch-backend cpu` saves gigabytes of CUDA libraries."


def write_requirements(out: Path, cell: Cell, deployment: Deployment) -> bool:
    """Write the file, and return whether it needs PyTorch's build for the CPU."""
    spec, recipe = cell.spec, deployment.cell.artifact.recipe
    preprocessing = deployment.column.answering.preprocessing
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
    wheels = metadata.packages_distributions().get(registry.runtime(spec.runtime).package, [])
    here = not named and version in map(_installed, wheels)
    lines = {name: f"{name}=={_installed(name)}" if here else name for name in libraries}
    # The preprocessing and the server are copies of ours, whichever environment ran the model.
    for name in (*(preprocessing.libraries if preprocessing else []), *_SERVER):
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
    has_torch = bool(lines.keys() & {"torch", "torchvision"}) and not deployment.index
    cpu_torch = has_torch and (deployment.cell.target.on_cpu or runtime != "torch")
    options += [_FOR_CPU] if cpu_torch else []
    (out / "requirements.txt").write_text("\n".join([*options, *lines.values(), ""]), "utf-8")
    return cpu_torch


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
