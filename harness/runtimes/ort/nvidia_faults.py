"""Diagnose why ONNX Runtime does not start on an NVIDIA GPU, and suggest a fix."""

import ctypes
import re
import sys
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

from harness.protocol.failures import UnavailableError
from harness.worker.cuda import driver_cuda, newer_driver

_LAST_ON_CUDA_12 = "onnxruntime-gpu[cuda,cudnn]<1.27"


@dataclass(frozen=True)
class Installation:
    """The installed NVIDIA software. CUDA versions are major versions."""

    version: str  # of onnxruntime-gpu
    needs: int | None  # the CUDA that it was built for
    driver: int | None  # the newest CUDA that the driver runs
    torch: int | None  # the CUDA of PyTorch's build: 0 for a CPU build, None without PyTorch
    has_cuda: bool  # the libraries that it needs can be loaded
    has_tensorrt: bool


def fault_in(installed: Installation, tensorrt: bool) -> UnavailableError | None:
    needs, name = installed.needs, f"onnxruntime-gpu {installed.version}"
    if needs is None or installed.driver is None:
        return None
    if installed.driver < needs:
        older = f", or pip install '{_LAST_ON_CUDA_12}'" if installed.driver == 12 else ""
        reason = f"{name} needs CUDA {needs}, and the driver stops at CUDA {installed.driver}"
        return UnavailableError(reason, newer_driver(needs) + older)
    if not installed.has_cuda:
        reason = f"{name} finds no CUDA {needs} and cuDNN libraries"
        if installed.torch is not None and installed.torch != needs:
            build = f"CUDA {installed.torch}" if installed.torch else "CPU"
            reason += f": it borrows PyTorch's, and that is a {build} build"
        wheel = f"onnxruntime-gpu[cuda,cudnn]=={installed.version}"
        if installed.torch == 12:  # cuDNN for two CUDA releases would overwrite itself
            wheel = _LAST_ON_CUDA_12
        return UnavailableError(reason, f"pip install '{wheel}'")
    if tensorrt and not installed.has_tensorrt:
        remedy = f"pip install 'tensorrt-cu{needs}-libs<11'"
        return UnavailableError(f"{name} finds no TensorRT 10 libraries", remedy)
    return None


def installation() -> Installation:
    """Inspect the installation. Call `load_nvidia_libraries` first."""
    build = vars(import_module("onnxruntime.capi.build_and_package_info"))
    needs = int(str(build.get("cuda_version") or 0).partition(".")[0]) or None
    return Installation(
        version=build["__version__"],
        needs=needs,
        driver=driver_cuda(),
        torch=_torch_cuda(),
        has_cuda=_can_load("cublasLt", needs) and _can_load("cudnn", 9),
        has_tensorrt=_can_load("nvinfer", 10),
    )


def _torch_cuda() -> int | None:
    """Read PyTorch's CUDA version from a file, since importing it would load its libraries."""
    for torch in metadata.distributions(name="torch"):
        text = Path(str(torch.locate_file("torch/version.py"))).read_text(encoding="utf-8")
        match = re.search(r"^cuda\b.*= ['\"](\d+)", text, re.MULTILINE)
        return int(match[1]) if match else 0
    return None


def _can_load(library: str, major: int | None) -> bool:
    on_windows = f"{library}{'_' if library == 'nvinfer' else '64_'}{major}.dll"
    try:
        ctypes.CDLL(
            on_windows if sys.platform == "win32" else f"lib{library}.so.{major}", winmode=0
        )
    except OSError:
        return False
    return True
