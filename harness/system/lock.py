"""The lock that keeps harness commands from disturbing each other, whatever their user or cache."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness import scratch
from harness.errors import BadInputError
from harness.system.progress import Progress


@contextmanager
def machine_reserved(progress: Progress, waits: bool = True) -> Iterator[None]:
    """Hold the lock. Unless it `waits`, raise BlockingIOError if another command holds it."""
    shared = os.environ.get("PUBLIC", tempfile.gettempdir()) if sys.platform == "win32" else "/tmp"
    path = Path(os.environ.get("HARNESS_LOCK") or Path(shared, "harness.lock"))
    with ExitStack() as cleanup:
        try:
            acquire = _open_lock(path, cleanup)
            if not (is_held := acquire(False)) and waits:
                progress.notice("waiting for another harness command to finish measuring")
                is_held = acquire(True)
        except OSError as error:
            problem = f"cannot lock {path}: {error.strerror}; set HARNESS_LOCK to another file"
            raise BadInputError(problem) from None
        if not is_held:
            raise BlockingIOError
        with suppress(OSError):
            scratch.clear_abandoned()
        yield


if sys.platform == "win32":
    from filelock import FileLock, Timeout

    def _open_lock(path: Path, cleanup: ExitStack) -> Callable[[bool], bool]:
        lock = FileLock(path, mode=0o666)
        cleanup.callback(lock.release)

        def acquire(wait: bool) -> bool:
            with suppress(Timeout):
                lock.acquire(blocking=wait, poll_interval=1)
            return lock.is_locked

        return acquire

else:
    import fcntl

    def _open_lock(path: Path, cleanup: ExitStack) -> Callable[[bool], bool]:
        """For reading: in a sticky folder, not even root may open another's file with O_CREAT."""
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            path.chmod(0o666)
        # On a read-only disk nobody can make the file, so all agree on its folder.
        descriptor = os.open(path if path.exists() else path.parent, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)

        def acquire(wait: bool) -> bool:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return False
            return True

        return acquire
