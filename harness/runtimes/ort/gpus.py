"""List GPU names in the order that ONNX Runtime numbers them, which it does not expose."""

import ctypes
import sys
import uuid
from typing import Any

from harness.protocol.backend import software_adapter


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
    """List the hardware adapters by DXGI index. DirectML refuses software ones."""
    adapters: dict[int, str] = {}
    if sys.platform == "win32":
        factory, adapter, index = ctypes.c_void_p(), ctypes.c_void_p(), 0
        if ctypes.WinDLL("dxgi").CreateDXGIFactory1(_IDXGI_FACTORY1, ctypes.byref(factory)):
            return adapters
        # Wine gives a well-known GPU's name to whatever it has, a software adapter too.
        caveat = ", as Wine names it" if hasattr(ctypes.WinDLL("ntdll"), "wine_get_version") else ""
        while _call(factory, _ENUM_ADAPTERS1, index, ctypes.byref(adapter)) == 0:
            description = _AdapterDescription()
            _call(adapter, _GET_DESC1, ctypes.byref(description))
            software = description.flags & _SOFTWARE_FLAG
            if not software and description.ids[:2] != _MICROSOFT_BASIC_RENDERER:
                adapters[index] = description.name + caveat
            _call(adapter, _RELEASE)
            index += 1
        _call(factory, _RELEASE)
    return adapters


def _call(interface: ctypes.c_void_p, slot: int, *arguments: Any) -> int:
    """Call a COM method by its vtable slot."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    method = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (1 + len(arguments)))
    return int(method(table[slot])(interface, *arguments))


class _InstanceRequest(ctypes.Structure):  # VkInstanceCreateInfo, with no layers or extensions
    _fields_ = (("structure_type", ctypes.c_uint32), ("unset", ctypes.c_uint64 * 7))


class _VulkanProperties(ctypes.Structure):  # VkPhysicalDeviceProperties
    _fields_ = (
        ("ids", ctypes.c_uint32 * 4),
        ("kind", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("limits", ctypes.c_uint64 * 128),
    )


_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4
_INSTANCE_CREATE_INFO, _MAX_ADAPTERS = 1, 64


def webgpu_adapters(low_power: bool = False) -> dict[int, str | None]:
    """Return the adapter that WebGPU will pick, with no name if that is unpredictable."""
    if sys.platform == "win32":  # DXGI does not tell integrated from discrete
        hardware = [(_DISCRETE, name) for name in directx_adapters().values()]
        return predict_adapter([*hardware, (_SOFTWARE, "Microsoft Basic Render Driver")], low_power)
    if sys.platform == "darwin":
        return {0: None}
    return predict_adapter(_vulkan_adapters(), low_power)


def predict_adapter(adapters: list[tuple[int, str]], low_power: bool) -> dict[int, str | None]:
    """Predict WebGPU's choice from each adapter's Vulkan type and name."""
    first, second = (_INTEGRATED, _DISCRETE) if low_power else (_DISCRETE, _INTEGRATED)
    best = (
        [adapter for adapter in adapters if adapter[0] == first]
        or [adapter for adapter in adapters if adapter[0] == second]
        or adapters
    )
    names = {software_adapter(name) if kind == _SOFTWARE else name for kind, name in best}
    return {0: None if len(names) > 1 else names.pop()} if names else {}


def _vulkan_adapters() -> list[tuple[int, str]]:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    request, instance = _InstanceRequest(_INSTANCE_CREATE_INFO), ctypes.c_void_p()
    if vulkan.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)):
        return []
    count, handles = ctypes.c_uint32(_MAX_ADAPTERS), (ctypes.c_void_p * _MAX_ADAPTERS)()
    status = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    adapters = []
    for handle in handles[: count.value if status >= 0 else 0]:
        properties = _VulkanProperties()
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), ctypes.byref(properties))
        adapters.append((properties.kind, properties.name.decode(errors="replace")))
    vulkan.vkDestroyInstance(instance, None)
    return adapters
