"""The cache: folders named by what they were made from, written atomically, verified on use."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from harness import scratch
from harness.digests import digest, file_digest
from harness.system.progress import Progress

ABOUT = "about.txt"  # one line in a cache entry, for `harness cache`
_MANIFEST = "manifest.json"
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)
_ENTRY = re.compile(r"[0-9a-f]{24}(\.partial)?")


def default_root() -> Path:
    moved = os.environ.get("HARNESS_CACHE")
    root = Path(moved).expanduser() if moved else platformdirs.user_cache_path("inference-harness")
    return root.absolute()


def folder_digests(
    folder: Path, fingerprint: Callable[[Path], str] = file_digest
) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): fingerprint(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / _MANIFEST and "__pycache__" not in path.parts
    }


class Cache:
    """Stores entries at ROOT/KIND/DIGEST."""

    def __init__(self, progress: Progress | None = None, root: Path | None = None) -> None:
        self.root = root or default_root()
        self._progress = progress or Progress()
        self._verified: dict[str, Path] = {}
        self._private_root: Path | None = None

    def entry(
        self,
        kind: str,
        key: object,
        build: Callable[[Path], None],
        fingerprint: Callable[[Path], str] = file_digest,
    ) -> Path:
        """Return an entry's folder. If it is missing or damaged, `build` fills a new one first."""
        name = f"{kind}/{digest(key)}"
        if name not in self._verified:
            folder = self.root / name
            if not _is_intact(folder, fingerprint):
                with ExitStack() as locks:
                    try:
                        missing = self._claim(folder, fingerprint, locks)
                    except OSError as error:
                        if error.errno not in _NOT_WRITABLE:
                            raise
                        folder = self._fallback_root(error) / name
                        missing = self._claim(folder, fingerprint, locks)
                    if missing:
                        _fill(folder, build, fingerprint)
            self._verified[name] = folder
        return self._verified[name]

    @cached_property
    def temporary(self) -> "Cache":
        """Return a private cache that is deleted on exit."""
        return Cache(self._progress, scratch.until_exit("cache"))

    def has(self, kind: str, key: object) -> bool:
        """Return whether an entry exists, without verifying it."""
        return (self.root / kind / digest(key) / _MANIFEST).exists()

    def _claim(self, folder: Path, fingerprint: Callable[[Path], str], locks: ExitStack) -> bool:
        """Lock an entry and clear its folder. Return False if another command has just built it."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        locks.enter_context(FileLock(folder.with_suffix(".lock")))
        if _is_intact(folder, fingerprint):
            return False
        partial = folder.with_suffix(".partial")
        if damaged := folder.exists():
            shutil.rmtree(folder)
        if partial.exists():
            shutil.rmtree(partial)
        partial.mkdir()
        if damaged:
            self._progress.notice(f"rebuilding a damaged cache entry ({folder.parent.name})")
        return True

    def _fallback_root(self, error: OSError) -> Path:
        """Return a temporary root, for when the cache is not writable."""
        if self._private_root is None:
            self._progress.notice(
                f"cannot write to the cache ({error.strerror}), so new exports are not kept; "
                "set HARNESS_CACHE to move it"
            )
            self._private_root = scratch.until_exit("cache")
        return self._private_root


def _fill(folder: Path, build: Callable[[Path], None], fingerprint: Callable[[Path], str]) -> None:
    partial = folder.with_suffix(".partial")
    try:
        build(partial)
        manifest = json.dumps(folder_digests(partial, fingerprint))
        (partial / _MANIFEST).write_text(manifest, encoding="utf-8")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_intact(folder: Path, fingerprint: Callable[[Path], str]) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return all(fingerprint(folder / name) == known for name, known in manifest.items())
    except (OSError, ValueError, AttributeError):
        return False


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
        if _ENTRY.fullmatch(folder.name) and _is_entry(folder)
    ]


def remove(entry: Stored) -> bool:
    """Delete an entry. Return False if it is being built or cannot be deleted."""
    lock = entry.folder.with_suffix(".lock")
    with suppress(Timeout, OSError):
        with FileLock(lock, blocking=False):
            shutil.rmtree(entry.folder)
        lock.unlink(missing_ok=True)
        entry.folder.parent.rmdir()  # if that was the last of its kind
    return not entry.folder.exists()


def _is_entry(folder: Path) -> bool:
    return folder.is_dir() and (folder.suffix == ".partial" or (folder / _MANIFEST).exists())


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
