"""Let ONNX Runtime find pip's NVIDIA libraries. A deployment script holds a copy of this code."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import onnxruntime as ort

_DLL_FOLDERS = ("nvidia/*/bin", "nvidia/*/bin/x86_64", "tensorrt_libs")


def load_nvidia_libraries(tensorrt: bool) -> None:
    if sys.platform == "win32":  # preload_dlls misses some of cuDNN's, which cuDNN seeks on PATH
        packages = Path(ort.__file__).parents[1]
        folders = [str(folder) for pattern in _DLL_FOLDERS for folder in packages.glob(pattern)]
        os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if tensorrt:
        with suppress(ImportError):  # the system may have it instead
            import tensorrt_libs  # noqa: F401  (importing it loads its libraries)
