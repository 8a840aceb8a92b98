"""The cache: folders named by what they were made from, written atomically, verified on use."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.digests import digest, file_digest
from harness.system.progress import Progress

_MANIFEST = "manifest.json"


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
    """Entries lie at ROOT/KIND/DIGEST."""

    def __init__(self, progress: Progress | None = None, root: Path | None = None) -> None:
        self.root = root or default_root()
        self._progress = progress or Progress()
        self._verified: dict[str, Path] = {}
        self._writable_root: Path | None = None

    def entry(
        self,
        kind: str,
        key: object,
        build: Callable[[Path], None],
        fingerprint: Callable[[Path], str] = file_digest,
    ) -> Path:
        """The entry's folder. If it is missing or damaged, `build` fills a new one first."""
        name = f"{kind}/{digest(key)}"
        if name not in self._verified:
            folder = self.root / name
            if not _is_whole(folder, fingerprint):
                folder = self._writable() / name
                self._build(folder, build, fingerprint)
            self._verified[name] = folder
        return self._verified[name]

    def _build(
        self, folder: Path, build: Callable[[Path], None], fingerprint: Callable[[Path], str]
    ) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_whole(folder, fingerprint):
                return  # another command made it while we waited
            if folder.exists():
                self._progress.notice(f"rebuilding a damaged cache entry ({folder.parent.name})")
            partial = folder.with_suffix(".partial")
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                manifest = json.dumps(folder_digests(partial, fingerprint))
                (partial / _MANIFEST).write_text(manifest, encoding="utf-8")
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def _writable(self) -> Path:
        if self._writable_root is None:
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.root).close()
                self._writable_root = self.root
            except OSError as error:
                self._progress.notice(
                    f"cannot write to the cache ({error.strerror}), so new exports are not kept; "
                    "set HARNESS_CACHE to move it"
                )
                self._writable_root = Path(tempfile.mkdtemp(prefix="harness-cache-"))
                atexit.register(shutil.rmtree, self._writable_root, ignore_errors=True)
        return self._writable_root


def _is_whole(folder: Path, fingerprint: Callable[[Path], str]) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return all(fingerprint(folder / name) == known for name, known in manifest.items())
    except (OSError, ValueError, AttributeError):
        return False
