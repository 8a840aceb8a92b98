"""Write a picked cell out: its model, pinned requirements, inputs and a script."""

import copy
import json
import re
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from harness.deploy.script import Job, inputs_file, script
from harness.errors import BadInputError
from harness.results.cells import Cell, Results

_WHEELS = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "directml": "onnxruntime-directml",
}
_ORT_WHEELS = ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime")
_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "huggingface": "transformers"}
_SOURCES = ("python", "pt2", *_LIBRARIES)


def write_deployment(
    out: Path, results: Results, cell: Cell, job: Job, model_files: list[Path]
) -> list[str]:
    """Returns the ways in which the script differs from the measurement."""
    _refuse_unscriptable(job)
    workload, settings = results.workload_of(cell), results.run_of(cell).settings
    assert workload is not None
    job = copy.deepcopy(job)
    (out / "model").mkdir(parents=True)
    places = job["model"].get("source") or job["model"]
    for key in ("path", "weights"):
        if places.get(key):
            places[key] = _copy(Path(places[key]), model_files, out)
    for number, group in enumerate(job["groups"]):
        np.savez(out / inputs_file(number), *map(_array, group))
    (out / "run.py").write_text(script(job, cell, settings, workload.groups), encoding="utf-8")
    (out / "requirements.txt").write_text("\n".join(_requirements(cell, job)) + "\n", "utf-8")

    differences = {
        f"the script is Python, and the cell ran from {cell.spec.host}": cell.spec.host != "python",
        "the script's time includes the I/O that `inference_only` left out": settings.mode
        != "full",
        "add whatever the factory imports or reads": places.get("kind") == "python",
    }
    return [text for text, applies in differences.items() if applies]


def _refuse_unscriptable(job: Job) -> None:
    source = job["model"].get("source")
    obstacles = {
        "bfloat16 inputs": any(tensor["dtype"] == "bfloat16" for tensor in job["groups"][0]),
        "CUDA graphs": job["options"].get("enable_cuda_graph"),
        "a single operator on PyTorch": source and source["kind"] not in _SOURCES,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise BadInputError(f"--out cannot write a script for {obstacle}; pick without --out")


def _copy(path: Path, model_files: list[Path], out: Path) -> str:
    """Copy a file or a model's folder with the files that belong to it. Returns its new name."""
    home = path if path.is_dir() else path.parent
    if path.is_dir() or path in model_files:
        files = [file for file in model_files if file.is_relative_to(home)]
    else:  # made by the exporter, which names a second file of weights after the first
        files = [file for file in home.iterdir() if file.name.startswith(path.stem)]
    for file in files:
        copied = out / "model" / file.relative_to(home)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copied)
    return ("model" / path.relative_to(home)).as_posix()


def _array(tensor: dict[str, Any]) -> Any:
    file = Path(tensor["file"])
    if tensor["dtype"] == "string":
        return np.array(json.loads(file.read_bytes()), str).reshape(tensor["shape"])
    return np.fromfile(file, tensor["dtype"]).reshape(tensor["shape"])


def _requirements(cell: Cell, job: Job) -> list[str]:
    spec, source = cell.spec, job["model"].get("source") or {}
    version = (cell.actual.version or spec.version or "").partition("+")[0]
    named = {re.split(r"[^\w.-]", package)[0].lower(): package for package in spec.packages}
    runtime = spec.runtime
    if runtime == "ort":
        wheels = [name for name in named if name.startswith("onnxruntime")]
        wheels += [name for name in _ORT_WHEELS if _installed(name) == version]
        runtime = next(iter(wheels), _WHEELS.get(job["device"], "onnxruntime"))
    libraries = [
        "numpy",
        *([_LIBRARIES[source["kind"]]] if source.get("kind") in _LIBRARIES else []),
    ]
    if str(source.get("weights")).lower().endswith(".safetensors"):
        libraries.append("safetensors")
    # Other libraries' versions are not on record, but are known where this environment measured.
    here = not named and _installed(runtime) == version
    pinned = {name: f"{name}=={_installed(name)}" if here else name for name in libraries}
    extras = "[cuda,cudnn]" if runtime == "onnxruntime-gpu" and job["device"] != "cpu" else ""
    return list((pinned | named | {runtime: f"{runtime}{extras}=={version}"}).values())


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
