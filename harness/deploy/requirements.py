"""A deployment's `requirements.txt`, with the wheels that only the user has."""

import re
import shutil
from importlib import metadata
from pathlib import Path

from harness import registry
from harness.deploy.rebuild import Deployment
from harness.errors import BadInputError
from harness.results.cells import Cell

_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "huggingface": "transformers"}


def write_requirements(out: Path, cell: Cell, deployment: Deployment) -> None:
    spec, recipe = cell.spec, deployment.job.model.recipe
    version = cell.actual.version or spec.version or ""
    version = version if deployment.index else version.partition("+")[0]  # PyPI has no such builds
    named = {_name(each): _carried(each, out) for each in deployment.packages}
    kind = spec.device.partition(":")[0]
    requirement = registry.runtime(spec.runtime).requirement(kind, version, list(named))
    runtime, libraries = requirement.partition("[")[0], ["numpy"]
    if recipe and recipe.kind in _LIBRARIES:
        libraries.append(_LIBRARIES[recipe.kind])
    if recipe and str(recipe.weights).lower().endswith(".safetensors"):
        libraries.append("safetensors")
    if any(file.name == "module.pickle" for file in deployment.model_files):
        libraries += ["cloudpickle"] if recipe else []
    libraries += deployment.data.dataset.preprocessing.libraries if deployment.data else []
    libraries += ["tokenizers", *deployment.prompting[0].libraries] if deployment.prompting else []
    # Other libraries' versions are not on record, but are known where this environment measured.
    here = not named and _installed(runtime) == version
    lines = {name: f"{name}=={_installed(name)}" if here else name for name in libraries} | named
    lines = {_name(each): each for each in registry.runtime(spec.runtime).deploy_packages} | lines
    archives = {_name(each) for each in deployment.packages if isinstance(each, Path)}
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
