"""Notice a user's file that changes during a run, even if the change is undone."""

import time
from collections.abc import Iterable
from pathlib import Path

from harness.digests import visible_files
from harness.protocol.failures import ExternalError

Stamps = dict[Path, tuple[int, ...]]  # empty for a file that is gone


def stamps_of(paths: Iterable[Path], read_since_ns: int) -> Stamps:
    """Stamp files and folders. Raise if one has changed since `read_since_ns`."""
    files = [file for path in paths for file in (visible_files(path) if path.is_dir() else [path])]
    stamps = {file: _stamp(file) for file in files}
    now = time.time_ns()
    for file, stamp in stamps.items():
        if not stamp or any(read_since_ns < moment <= now for moment in stamp[:2]):
            raise _changed_error(file)
    return stamps


def check_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise _changed_error(file)


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _changed_error(file: Path) -> ExternalError:
    remedy = "run again once it is as you want it; if it is as it was, --resume goes on"
    return ExternalError(f"{file.name} changed during the run", remedy=remedy)
