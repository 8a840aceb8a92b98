"""Ask NVIDIA's driver about itself and its GPUs, without any runtime."""

import ctypes
import sys
from dataclasses import dataclass

_COMPUTE_CAPABILITY_MAJOR = 75
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major release


@dataclass(frozen=True)
class CudaGpu:
    name: str
    has_tf32: bool


def cuda_gpus() -> list[CudaGpu]:
    """List the GPUs that CUDA_VISIBLE_DEVICES lets a runtime see."""
    driver, count, device, major = _driver(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    name, gpus = ctypes.create_string_buffer(256), []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        gpus.append(CudaGpu(name.value.decode(), major.value >= 8))
    return gpus


def driver_cuda() -> int | None:
    """Return the newest major CUDA release that the driver supports, or None without a driver."""
    driver, version = _driver(), ctypes.c_int()
    if not driver or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def newer_driver(cuda: int) -> str:
    """Say what to do about a driver that is too old for this major release of CUDA."""
    first = _FIRST_DRIVERS.get(cuda)
    return "update the NVIDIA driver" + (f" to {first} or later" if first else "")


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
