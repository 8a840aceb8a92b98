"""The machine's GPUs and their drivers, as the system and NVML report them."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from harness.results.records import Gpu
from harness.system.hardware.system import output_of, text_of

_DISPLAY_CLASS = "0x03"
_WINDOWS_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def installed() -> list[Gpu]:
    with _nvml() as handles:
        nvidia = [
            Gpu(
                name=_query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
                driver=_query(pynvml.nvmlSystemGetDriverVersion),
                memory_bytes=getattr(_query(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", None),
            )
            for handle in handles
        ]
    return nvidia + [gpu for gpu in _system_gpus() if not (nvidia and "nvidia" in gpu.name.lower())]


def has_nvidia() -> bool:
    """Return whether there is an NVIDIA GPU with a working driver."""
    with _nvml() as handles:
        return bool(handles)


def memory_of(pid: int) -> int | None:
    """Return a process's NVIDIA GPU memory. Windows and containers often do not report it."""
    with _nvml() as handles:
        used = [
            process.usedGpuMemory
            for handle in handles
            for process in _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
            if process.pid == pid and process.usedGpuMemory
        ]
    return sum(used) or None


@contextmanager
def _nvml() -> Iterator[list[Any]]:
    _query(pynvml.nvmlInit)
    indices = range(_query(pynvml.nvmlDeviceGetCount) or 0)
    handles = (_query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices)
    yield [handle for handle in handles if handle is not None]
    _query(pynvml.nvmlShutdown)


def _query(query: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML, or return None if it fails, as for a lost GPU or for memory under MIG."""
    with suppress(pynvml.NVMLError):
        return query(*arguments)
    return None


def _system_gpus() -> Iterator[Gpu]:
    if sys.platform == "win32":
        import winreg

        for number in range(32):
            key_path = rf"{_WINDOWS_ADAPTERS}\{number:04}"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key_path) as key:
                name, driver = (
                    winreg.QueryValueEx(key, value)[0] for value in ("DriverDesc", "DriverVersion")
                )
                yield Gpu(name=name, driver=driver)
    elif sys.platform == "darwin":
        listing = json.loads(output_of("system_profiler", "-json", "SPDisplaysDataType") or "{}")
        for entry in listing.get("SPDisplaysDataType", []):
            yield Gpu(name=entry.get("sppci_model", "GPU"))
    else:
        for device in sorted(Path("/sys/bus/pci/devices").glob("*")):
            if text_of(device / "class").startswith(_DISPLAY_CLASS):
                named = shlex.split(output_of("lspci", "-mm", "-s", device.name))[2:4]
                ids = f"PCI {text_of(device / 'vendor')}:{text_of(device / 'device')}"
                driver = device / "driver"
                yield Gpu(
                    name=" ".join(named) or ids,
                    driver=driver.resolve().name if driver.exists() else None,
                )
