"""A file a runtime, named after it, that defines `BACKEND`."""

import importlib

from harness.worker.backends.base import Backend
from harness.worker.failures import UnavailableError, one_line

_PACKAGES = {"ort": "onnxruntime"}


def load_backend(runtime: str) -> type[Backend]:
    try:
        backend: type[Backend] = importlib.import_module(f"{__name__}.{runtime}").BACKEND
    except (ImportError, OSError) as error:
        package = _PACKAGES.get(runtime, runtime)
        raise UnavailableError(
            f"{package} cannot be imported: {one_line(error)}", f"pip install {package}"
        ) from error
    return backend
