"""Fetch models from the Hugging Face hub. What its cache holds is used without asking the hub."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from harness.formats.onnx import files as onnx_files
from harness.formats.onnx import graphs as onnx_graphs
from harness.protocol.failures import InvalidError, UnavailableError, one_line
from harness.tasks import Describe, Description

_INDEX = "model.safetensors.index.json"


def folder(name: str, key: str) -> tuple[Path, list[Path]]:
    """A model's folder, and its files: the configuration first, then safetensors weights."""
    config = _required(name, "config.json", key)
    # Look for both in the cache first, or a sharded model would always ask for the single file.
    for download in (False, True):
        if weights := _fetch(name, "model.safetensors", key, download):
            return config.parent, [config, weights]
        if index := _fetch(name, _INDEX, key, download):
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return config.parent, [config, index, *(_required(name, s, key) for s in shards)]
    problem = f"{name} has no model.safetensors, and pickled weights are never loaded"
    raise InvalidError(f"{problem}; name an ONNX file as {name}/onnx/model.onnx", key)


def describe_onnx(task: Describe, out: Path) -> Description:
    return onnx_files.describe_file(task, onnx_file(str(task.model.huggingface)))


def onnx_file(name: str) -> Path:
    """The file `owner/repository/path.onnx`, with its external data."""
    key, parts = "huggingface", name.split("/", 2)
    if len(parts) != 3:
        raise InvalidError(f"expected owner/repository/file.onnx, not '{name}'", key)
    repository, file = "/".join(parts[:2]), Path(parts[2])
    path = _required(repository, file.as_posix(), key)
    tensors = onnx_graphs.stored_tensors(onnx_files.read(path, key))
    places = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    for place in map(Path, places):
        if not place.anchor and ".." not in place.parts:  # any other is refused on reading
            _required(repository, (file.parent / place).as_posix(), key)
    return path


def _required(name: str, file: str, key: str) -> Path:
    path = _fetch(name, file, key, download=False) or _fetch(name, file, key, download=True)
    if path is None:
        raise InvalidError(f"found no {file} in {name}; check the name", key)
    return path


def _fetch(name: str, file: str, key: str, download: bool) -> Path | None:
    local = Path(name).expanduser()
    if local.is_absolute():
        return local / file if (local / file).is_file() else None
    hub = _client()
    try:
        if download:
            return Path(hub.hf_hub_download(name, file))
        cached = hub.try_to_load_from_cache(name, file)
        return Path(cached) if isinstance(cached, str) else None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        problem = f"the hub has no public model '{name}'; for a private one, run `hf auth login`"
        raise InvalidError(problem, key) from error
    except hub.errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # a mirror's answer, which lacks the hub's own error code
        reason = f"cannot download {name}: {one_line(error.__cause__ or error)}"
        raise UnavailableError(reason, "check the name, and the connection to the hub") from error
    except hub.errors.EntryNotFoundError:
        return None


def _client() -> Any:
    if not importlib.util.find_spec("huggingface_hub"):
        raise UnavailableError("huggingface_hub is not installed", "pip install huggingface-hub")
    import huggingface_hub.errors

    return huggingface_hub
