"""Read the limits that Linux's control groups set for this process, and their counters."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.system.hardware.system import text_of

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Quota:
    """Describes a limit on CPU time, as `docker --cpus` sets it. It does not say which CPUs."""

    cpus: float
    folder: Path

    def throttled_seconds(self) -> float:
        """Return for how long its processes have been stopped, summed over the CPUs."""
        counters = _counters(self.folder / "cpu.stat")
        return counters.get("throttled_usec", 0) / 1e6 + counters.get("throttled_time", 0) / 1e9

    def used_seconds(self) -> float:
        """Return the CPU time of all the processes that share it, or 0 if that is not counted."""
        if self.folder.is_relative_to(_ROOT / "cpu"):  # version 1 counts in a hierarchy of its own
            counted = _ROOT / "cpuacct" / self.folder.relative_to(_ROOT / "cpu")
            return int(text_of(counted / "cpuacct.usage") or 0) / 1e9
        return _counters(self.folder / "cpu.stat").get("usage_usec", 0) / 1e6


@cache
def cpu_quota() -> Quota | None:
    """Return the tightest quota of our group and its ancestors."""
    limits = {folder: text_of(folder / "cpu.max").split() for folder in _folders("")}
    for folder in _folders("cpu"):
        limits[folder] = [text_of(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    quotas = [
        Quota(int(limit[0]) / int(limit[1]), folder)
        for folder, limit in limits.items()
        if limit and limit[0].isdecimal()
    ]
    return min(quotas, key=lambda quota: quota.cpus, default=None)


def memory_limits() -> list[tuple[int, int]]:
    """List each group's limit and its unreclaimable memory."""
    return [
        (int(limit), _counters(folder / "memory.stat").get(counter, 0))
        for controller, file, counter in (
            ("", "memory.max", "anon"),
            ("memory", "memory.limit_in_bytes", "total_rss"),
        )
        for folder in _folders(controller)
        if (limit := text_of(folder / file)).isdecimal()
    ]


def _counters(file: Path) -> dict[str, int]:
    words = text_of(file).split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _folders(controller: str) -> list[Path]:
    """List our group and its ancestors. The controller "" means version 2."""
    for line in text_of(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            return [_ROOT / controller / folder for folder in (group, *group.parents)]
    return []
