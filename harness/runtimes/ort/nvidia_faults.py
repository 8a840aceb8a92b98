"""Why ONNX Runtime does not start on an NVIDIA GPU that is there, and what mends that."""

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
    """Each CUDA release is a major one."""

    version: str  # of onnxruntime-gpu
    needs: int | None  # the CUDA that it was built for
    driver: int | None  # the newest CUDA that the driver runs
    torch: int | None  # the CUDA of PyTorch's build: 0 for a CPU build, None without PyTorch
    has_cuda: bool  # the libraries that it needs can be loaded
    has_tensorrt: bool


def fault_in(found: Installation, tensorrt: bool) -> UnavailableError | None:
    needs, name = found.needs, f"onnxruntime-gpu {found.version}"
    if needs is None or found.driver is None:
        return None
    if found.driver < needs:
        older = f", or pip install '{_LAST_ON_CUDA_12}'" if found.driver == 12 else ""
        reason = f"{name} needs CUDA {needs}, and the driver stops at CUDA {found.driver}"
        return UnavailableError(reason, newer_driver(needs) + older)
    if not found.has_cuda:
        reason = f"{name} finds no CUDA {needs} and cuDNN libraries"
        if found.torch is not None and found.torch != needs:
            build = f"CUDA {found.torch}" if found.torch else "CPU"
            reason += f": it borrows PyTorch's, and that is a {build} build"
        wheel = f"onnxruntime-gpu[cuda,cudnn]=={found.version}"
        if found.torch == 12:  # cuDNN for two CUDA releases would overwrite itself
            wheel = _LAST_ON_CUDA_12
        return UnavailableError(reason, f"pip install '{wheel}'")
    if tensorrt and not found.has_tensorrt:
        remedy = f"pip install 'tensorrt-cu{needs}-libs<11'"
        return UnavailableError(f"{name} finds no TensorRT 10 libraries", remedy)
    return None


def installation() -> Installation:
    """As it is once `load_nvidia_libraries` has run."""
    build = vars(import_module("onnxruntime.capi.build_and_package_info"))
    needs = int(str(build.get("cuda_version") or 0).partition(".")[0]) or None
    return Installation(
        version=build["__version__"],
        needs=needs,
        driver=driver_cuda(),
        torch=_torch_cuda(),
        has_cuda=_loads("cublasLt", needs) and _loads("cudnn", 9),
        has_tensorrt=_loads("nvinfer", 10),
    )


def _torch_cuda() -> int | None:
    """Read from its file, since importing PyTorch would load its libraries."""
    for torch in metadata.distributions(name="torch"):
        text = Path(str(torch.locate_file("torch/version.py"))).read_text(encoding="utf-8")
        found = re.search(r"^cuda\b.*= ['\"](\d+)", text, re.MULTILINE)
        return int(found[1]) if found else 0
    return None


def _loads(library: str, major: int | None) -> bool:
    on_windows = f"{library}{'_' if library == 'nvinfer' else '64_'}{major}.dll"
    try:
        ctypes.CDLL(
            on_windows if sys.platform == "win32" else f"lib{library}.so.{major}", winmode=0
        )
    except OSError:
        return False
    return True
