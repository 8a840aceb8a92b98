"""What else the machine is doing while we measure."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.system.hardware.cgroups import cpu_quota
from harness.system.hardware.machine import allowed_cpus, usable_cpus
from harness.system.hardware.system import output_of, text_of

_SHORTEST_WINDOW = 0.5  # seconds; CPU time is counted in ticks of 10 ms or more
_WINDOWS_POWER_SAVER = "a1841308-3541-4fab-bc81-f71556f20b4a"


class LoadMeter:
    """Measures how many of our CPUs are kept busy by other programs or virtual machines."""

    def __init__(self, pids: list[int]) -> None:
        self._pids = [os.getpid(), *pids]
        self._start = time.perf_counter()
        self._before = self._others_seconds()

    def other_load(self) -> float | None:
        elapsed, after = time.perf_counter() - self._start, self._others_seconds()
        if elapsed < _SHORTEST_WINDOW or after is None or self._before is None:
            return None
        on_our_cpus, in_our_quota = (
            (b - a) / elapsed for a, b in zip(self._before, after, strict=True)
        )
        # Under a quota we may run on any CPU, so others matter once they leave too few free.
        spare = len(allowed_cpus()) - usable_cpus()
        return round(max(0.0, on_our_cpus - spare, in_our_quota), 2)

    def _others_seconds(self) -> tuple[float, float] | None:
        with suppress(psutil.Error, IndexError):
            times = psutil.cpu_times(percpu=True)
            busy = sum(
                getattr(times[cpu], state, 0.0)
                for cpu in allowed_cpus()
                for state in ("user", "nice", "system", "steal")
            )
            ours = sum(sum(psutil.Process(pid).cpu_times()[:4]) for pid in self._pids)
            quota = cpu_quota()
            return busy - ours, (quota.used_seconds() if quota else 0) - ours
        return None


class ThrottleMeter:
    """Measures the share of the watched time in which a CPU quota stopped our processes."""

    def __init__(self) -> None:
        self._quota, self._stopped, self._elapsed = cpu_quota(), 0.0, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._quota:
            yield
            return
        start, before = time.perf_counter(), self._quota.throttled_seconds()
        yield
        self._elapsed += time.perf_counter() - start
        self._stopped += self._quota.throttled_seconds() - before

    @property
    def share(self) -> float | None:
        """Hold the time that threads were stopped against the quota, which is what they ran."""
        if not (self._quota and self._elapsed):
            return None
        return round(self._stopped / (self._stopped + self._quota.cpus * self._elapsed), 2)


def power_saving() -> str | None:
    with suppress(OSError, AttributeError):
        battery = psutil.sensors_battery()
        if battery and battery.power_plugged is False:
            return "on battery"
    if sys.platform == "win32":
        saving = _WINDOWS_POWER_SAVER in output_of("powercfg", "/getactivescheme")
        return "the Power saver plan" if saving else None
    if sys.platform == "darwin":
        saving = re.search(r"powermode\s+1", output_of("pmset", "-g"))
        return "Low Power Mode" if saving else None
    return _linux_power_saving(Path("/sys"))


def _linux_power_saving(root: Path) -> str | None:
    if text_of(root / "firmware/acpi/platform_profile") == "low-power":
        return "the low-power profile"
    policy = root / "devices/system/cpu/cpu0/cpufreq"
    # With a P-state driver, "powersave" is the ordinary dynamic governor, and the preference tells.
    preference = text_of(policy / "energy_performance_preference")
    if preference == "power":
        return "the power-saving energy preference"
    governed = "pstate" not in text_of(policy / "scaling_driver")
    if governed and text_of(policy / "scaling_governor") == "powersave":
        return "the powersave governor"
    return None
