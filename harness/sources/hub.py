"""Fetch models from the Hugging Face hub. Cached files are used without contacting it."""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.matrix.models import split_revision
from harness.protocol.failures import InvalidError, UnavailableError, in_words

_INDEX = "model.safetensors.index.json"


class Repository:
    """A model on the hub, pinned to one commit, or a local folder."""

    def __init__(self, name: str, key: str) -> None:
        """`name` may end in `@revision`. `key` is the matrix key that gave it."""
        self._key, self._local = key, Path(name).is_absolute()
        self._name, self._revision = (name, None) if self._local else split_revision(name)
        self.commit: str | None = None  # known once a file has been found

    def weights(self) -> tuple[Path, list[Path]]:
        """Return the model's folder and its files: the configuration, then the weights."""
        config = self.required("config.json")
        # Look for both in the cache first, or a sharded model would always ask for the single file.
        for download in (False, True):
            if weights := self._fetch("model.safetensors", download):
                return config.parent, [config, weights]
            if index := self._fetch(_INDEX, download):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return config.parent, [config, index, *map(self.required, shards)]
        problem = f"{self._name} has no model.safetensors, and pickled weights are never loaded"
        remedy = f"name an ONNX file as {self._name}/onnx/model.onnx"
        raise InvalidError(f"{problem}; {remedy}", self._key)

    def required(self, file: str) -> Path:
        path = self._fetch(file, download=False) or self._fetch(file, download=True)
        if path is None:
            raise InvalidError(f"found no {file} in {self._name}; check the name", self._key)
        return path

    def json(self, file: str) -> Any:
        """Read a JSON file, or return an empty mapping where there is none."""
        try:
            path = self._fetch(file, download=False) or self._fetch(file, download=True)
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InvalidError(f"{file} of {self._name} is not JSON: {error}", self._key) from None

    def is_sentence_model(self) -> bool:
        """Say whether sentence-transformers pools its outputs, as far as can be told offline."""
        with suppress(UnavailableError):
            return any(module["type"].endswith("Pooling") for module in self.json("modules.json"))
        return False

    def any_of(self, files: Sequence[str]) -> bool:
        """Fetch whichever of `files` exist, unless one is cached. Return whether any was found."""
        return any(
            any([self._fetch(file, download) for file in files])  # noqa: C419
            for download in (False, True)
        )

    def _fetch(self, file: str, download: bool) -> Path | None:
        if self._local:
            return path if (path := Path(self._name, file)).is_file() else None
        hub, result = _client(), None
        fetch = hub.hf_hub_download if download else hub.try_to_load_from_cache
        with self._translate_errors(hub.errors):
            result = fetch(self._name, file, revision=self.commit or self._revision)
        if not isinstance(result, str):
            return None
        self.commit = Path(result).parents[len(Path(file).parts) - 1].name
        return Path(result)

    @contextmanager
    def _translate_errors(self, errors: Any) -> Iterator[None]:
        """Translate the hub's errors into ours. A missing file is not an error."""
        name = self._name
        try:
            yield
        except errors.GatedRepoError as error:
            problem = f"{name} is gated; accept its terms on its page, then run `hf auth login`"
            raise InvalidError(problem, self._key) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            problem = (
                f"the hub has no public model '{name}'; for a private one, run `hf auth login`"
            )
            raise InvalidError(problem, self._key) from error
        except errors.RevisionNotFoundError as error:
            problem = f"{name} has no revision '{self.commit or self._revision}'"
            raise InvalidError(problem, self._key) from error
        except Exception as error:  # the type depends on the client's HTTP library
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            status = getattr(getattr(cause or error, "response", None), "status_code", None)
            if status == 404:  # a mirror's answer lacks the hub's own error code
                return
            why = f"the hub answered {status}" if status else in_words(cause or error)
            remedy = "check the name and the connection to the hub, or try again later"
            raise UnavailableError(f"cannot download {name}: {why}", remedy) from error


def _client() -> Any:
    if not importlib.util.find_spec("huggingface_hub"):
        raise UnavailableError("huggingface_hub is not installed", "pip install huggingface-hub")
    import huggingface_hub.errors

    return huggingface_hub
