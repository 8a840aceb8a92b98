"""A file a runtime, named after it, that defines `BACKEND`."""

import importlib
import sys
from pathlib import Path

from harness.protocol.backend import Backend
from harness.protocol.failures import UnavailableError, one_line

_PACKAGES = {"ort": "onnxruntime"}


def load_backend(runtime: str) -> type[Backend]:
    try:
        backend: type[Backend] = importlib.import_module(
            f"harness.runtimes.{runtime}.backend"
        ).BACKEND
    except (ImportError, OSError) as error:
        package = _PACKAGES.get(runtime, runtime)
        raise UnavailableError(
            f"{package} cannot be imported: {one_line(error)}", f"pip install {package}"
        ) from error
    return backend


def installed_bytes(runtime: str) -> int:
    """The size of a loaded runtime's own package, without its dependencies."""
    folder = Path(sys.modules[_PACKAGES.get(runtime, runtime)].__path__[0])
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
