"""Name GPUs in the order that ONNX Runtime numbers them, which it does not tell itself."""

import ctypes
import sys
import uuid
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CudaGpu:
    name: str
    has_tf32: bool


def cuda_gpus() -> list[CudaGpu]:
    """Asked of the driver, so CUDA_VISIBLE_DEVICES applies as it does to the runtime."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, device, major = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    name, compute_capability_major = ctypes.create_string_buffer(256), 75
    gpus = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), compute_capability_major, device)
        gpus.append(CudaGpu(name.value.decode(), major.value >= 8))
    return gpus


class _AdapterDescription(ctypes.Structure):  # DXGI_ADAPTER_DESC1
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("ids", ctypes.c_uint32 * 4),
        ("memory", ctypes.c_size_t * 3),
        ("luid", ctypes.c_uint32 * 2),
        ("flags", ctypes.c_uint32),
    )


_IDXGI_FACTORY1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_RELEASE, _GET_DESC1, _ENUM_ADAPTERS1 = 2, 10, 12
_SOFTWARE_FLAG, _MICROSOFT_BASIC_RENDERER = 2, [0x1414, 0x8C]


def directx_adapters() -> dict[int, str]:
    """Hardware adapters by DXGI index. DirectML refuses software ones."""
    adapters: dict[int, str] = {}
    if sys.platform == "win32":
        factory, adapter, index = ctypes.c_void_p(), ctypes.c_void_p(), 0
        if ctypes.WinDLL("dxgi").CreateDXGIFactory1(_IDXGI_FACTORY1, ctypes.byref(factory)):
            return adapters
        while _call(factory, _ENUM_ADAPTERS1, index, ctypes.byref(adapter)) == 0:
            found = _AdapterDescription()
            _call(adapter, _GET_DESC1, ctypes.byref(found))
            if not found.flags & _SOFTWARE_FLAG and found.ids[:2] != _MICROSOFT_BASIC_RENDERER:
                adapters[index] = found.name
            _call(adapter, _RELEASE)
            index += 1
        _call(factory, _RELEASE)
    return adapters


def _call(interface: ctypes.c_void_p, slot: int, *arguments: Any) -> int:
    """Call a COM method by its place in the object's table."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    method = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (1 + len(arguments)))
    return int(method(table[slot])(interface, *arguments))
