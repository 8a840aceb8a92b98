"""Describe this machine: what it is made of, and how much of it we may use."""

import hashlib
import math
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from harness.results.records import Machine
from harness.system.hardware import gpus
from harness.system.hardware.cgroups import cpu_quota, memory_limits
from harness.system.hardware.system import output_of, text_of

_CPUS = Path("/sys/devices/system/cpu")


def describe_machine(name: str | None = None, hourly_cost: float | None = None) -> Machine:
    cpu, installed = _cpu_name(), gpus.installed()
    identifiers = [text_of(Path("/etc/machine-id")), platform.node(), cpu]
    identifiers += [gpu.name for gpu in installed]
    identity = hashlib.sha256("\n".join([*identifiers, name or ""]).encode()).hexdigest()[:12]
    return Machine(
        id=identity,
        name=name or f"{cpu.partition(',')[0]} ({identity[:4]})",  # a host name may be a user's
        cpu=cpu,
        cores=psutil.cpu_count(logical=False),
        usable_cpus=usable_cpus(),
        memory_bytes=min([psutil.virtual_memory().total, *(cap for cap, _ in memory_limits())]),
        gpus=installed,
        os=_os_name(),
        python=platform.python_version(),
        hourly_cost=hourly_cost,
    )


def processor_name(device: str | None) -> str:
    """Name the hardware that compiled code depends on: the CPU and any accelerator."""
    return " with ".join(filter(None, [_cpu_name(), device]))


def allowed_cpus() -> list[int]:
    if hasattr(psutil.Process, "cpu_affinity"):
        return psutil.Process().cpu_affinity() or []
    return list(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    allowed, quota = len(allowed_cpus()), cpu_quota()
    return max(1, min(allowed, math.floor(quota.cpus))) if quota else allowed


def usable_cores() -> int:
    usable = usable_cpus()
    return min(usable, psutil.cpu_count(logical=False) or usable)


def performance_cores() -> int | None:
    """Count the fast cores of a CPU that also has efficiency cores, or return None."""
    cores, cpus = psutil.cpu_count(logical=False) or 0, os.cpu_count() or 0
    if sys.platform == "darwin":
        fast = int(output_of("sysctl", "-n", "hw.perflevel0.physicalcpu") or 0)
    elif cores < cpus < 2 * cores:  # Intel's, of which only the fast ones have two threads
        fast = cpus - cores
    else:
        speeds = [int(text_of(file) or 0) for file in _CPUS.glob("cpu*/cpu_capacity")]
        fast = sum(speed > 0.8 * max(speeds) for speed in speeds)
    return fast if 0 < fast < usable_cores() else None


def thread_limit() -> int | None:
    """Return a thread count if a runtime's default would exceed the affinity or quota."""
    return usable_cores() if usable_cpus() < (os.cpu_count() or 1) else None


def available_memory() -> int:
    spare = [cap - used for cap, used in memory_limits()]
    return min([psutil.virtual_memory().available, *spare])


@cache
def _cpu_name() -> str:
    if sys.platform == "win32":
        import winreg

        key_path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key_path) as key:
            name = str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    elif sys.platform == "darwin":
        name = output_of("sysctl", "-n", "machdep.cpu.brand_string")
    else:  # on Arm, only lscpu has a name
        name = _cpu_model(text_of(Path("/proc/cpuinfo"))) or _cpu_model(output_of("lscpu"))
    return " ".join(name.split()) or platform.machine()


def _cpu_model(listing: str) -> str:
    """Parse the CPU's name, adding the family and model where a cloud hides the number."""
    lines = (line.partition(":") for line in reversed(listing.splitlines()))
    fields = {key.strip().lower(): value.strip() for key, _, value in lines}
    name = fields.get("model name", "")
    if name and "cpu family" in fields and not re.search(r"\d", name.partition("@")[0]):
        return f"{name}, family {fields['cpu family']} model {fields.get('model')}"
    return name


def _os_name() -> str:
    name = f"{platform.system()} {platform.release()}"
    if sys.platform == "darwin":
        name = f"macOS {platform.mac_ver()[0]}"
    with suppress(OSError):
        name = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {name}"
    return f"{name}, {platform.machine()}"


def instruction_sets() -> str:
    """Identify what a compiler may use on this CPU. Cloud CPUs of several kinds share one name."""
    with suppress(OSError):
        if found := re.search(r"^(flags|Features)\b.*", Path("/proc/cpuinfo").read_text(), re.M):
            return found[0]
    return str(processor_name(None))
