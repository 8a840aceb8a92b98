"""Name the disk that a failure came from."""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from harness.protocol.failures import ExternalError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_MIN_FREE = 2**20  # bytes


def disk_error(error: OSError, folder: Path | None, phase: str, log: str = "") -> ExternalError:
    """Explain a failed write to the cache's `folder` or, with None, the temporary folder."""
    if folder is None or (is_full(None) and not is_full(folder)):
        place, variable = "the temporary folder", "TMPDIR"
    else:
        place, variable = "the cache", "HARNESS_CACHE"
    if error.errno in _FULL:
        reason, remedy = f"the disk of {place} is full", "free some space"
    else:
        reason, remedy = f"cannot write to {place}: {error.strerror}", "mend that"
    remedy += f", or move it with {variable}; then --resume tries again"
    return ExternalError(reason, phase=phase, remedy=remedy, log=log)


def blame(reason: str, folder: Path | None, phase: str, log: str) -> ExternalError | None:
    """Return an error if a child failed on a full disk, which libraries report in many ways."""
    reported = any(os.strerror(number) in reason for number in _FULL)
    if reported or is_full(None) or is_full(folder):
        return disk_error(OSError(errno.ENOSPC, reason), folder, phase, log)
    return None


def is_full(folder: Path | None) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder or tempfile.gettempdir()).free < _MIN_FREE
    return False
