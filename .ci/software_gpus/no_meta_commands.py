"""DirectML stops where Wine leaves out ID3D12Device5::EnumerateMetaCommands. This answers "none".

A .pth file imports it into every process of the Windows Python.
"""

import ctypes as c
import os
import sys
import uuid

DEVICE_5 = uuid.UUID("8b4f173b-2fea-4b80-8f58-4307191ab95d").bytes_le
FEATURE_LEVEL_11, SLOT, READ_WRITE = 0xB000, 59, 4
device = c.c_void_p()


@c.WINFUNCTYPE(c.c_long, c.c_void_p, c.POINTER(c.c_uint), c.c_void_p)
def none(device, count, descriptions):
    count[0] = 0
    return 0


def patch(event, arguments):
    """All devices share one function table, so patching one of our own is enough."""
    if event != "import" or arguments[0] != "onnxruntime" or device:
        return
    if c.WinDLL("d3d12").D3D12CreateDevice(None, FEATURE_LEVEL_11, DEVICE_5, c.byref(device)) == 0:
        entry = c.cast(device, c.POINTER(c.c_size_t))[0] + SLOT * 8
        c.windll.kernel32.VirtualProtect(c.c_void_p(entry), 8, READ_WRITE, c.byref(c.c_ulong()))
        c.c_size_t.from_address(entry).value = c.cast(none, c.c_void_p).value


if os.environ.get("DISPLAY"):  # without one, Wine has no GPU
    sys.addaudithook(patch)
