"""What lies in the cache, and how to remove it. HARNESS_CACHE may name a folder that holds more."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from harness.system.builds import ABOUT

_ENTRY = re.compile(r"[0-9a-f]{24}(\.partial)?")


@dataclass(frozen=True)
class Stored:
    folder: Path
    size_bytes: int
    about: str

    @property
    def kind(self) -> str:
        return self.folder.parent.name


def stored(root: Path) -> list[Stored]:
    return [
        Stored(folder, _size(folder), _about(folder))
        for folder in sorted(root.glob("*/*"))
        if _ENTRY.fullmatch(folder.name) and _is_ours(folder)
    ]


def remove(entry: Stored) -> bool:
    """False where another command is building the entry, or its files cannot be deleted."""
    lock = entry.folder.with_suffix(".lock")
    with suppress(Timeout, OSError):
        with FileLock(lock, blocking=False):
            shutil.rmtree(entry.folder)
        lock.unlink(missing_ok=True)
        entry.folder.parent.rmdir()  # if that was the last of its kind
    return not entry.folder.exists()


def _is_ours(folder: Path) -> bool:
    return folder.is_dir() and (folder.suffix == ".partial" or (folder / "manifest.json").exists())


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # a build may be removing it
            total += 0 if path.is_dir() else path.lstat().st_size
    return total


def _about(folder: Path) -> str:
    if folder.suffix == ".partial":
        return "unfinished"
    try:
        return (folder / ABOUT).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
