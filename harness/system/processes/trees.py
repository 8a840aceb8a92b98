"""Measure a process together with all that it has started."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def members(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def memory_of(pid: int) -> tuple[int | None, int | None]:
    """Return the resident and the peak bytes. Pages that the processes share count once."""
    private = shared = freed = 0
    for process in members(pid):
        try:
            memory = process.memory_full_info()
            private, shared = private + memory.uss, max(shared, memory.rss - memory.uss)
            freed += max(0, _peak(process) - memory.rss)
        except psutil.NoSuchProcess:
            continue
        except (psutil.Error, OSError):  # as on macOS, which tells only root
            return None, None
    return (private + shared, private + shared + freed) if private else (None, None)


def _peak(process: psutil.Process) -> int:
    """Return a process's highest resident bytes, or 0 where the system does not tell another's."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    return int(getattr(process.memory_info(), "peak_wset", 0))
