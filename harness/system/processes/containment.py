"""Tie a process and its children to ours, so that none outlives us, even after `kill -9`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

if sys.platform == "win32":
    import ctypes
    import time

    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.CreateJobObjectW.restype = _KERNEL.OpenProcess.restype = ctypes.c_void_p
    _ACCOUNTING, _EXTENDED_LIMITS, _SET_QUOTA_AND_TERMINATE = 1, 9, 0x0101
    _KILL_ON_CLOSE, _NO_CRASH_DIALOG, _CREATE_SUSPENDED = 0x2000, 0x0400, 0x0004
    _EXIT_TIMEOUT = 5  # seconds; a process stuck in a driver may never finish dying

    # In a group of its own, a worker does not see Ctrl-C. It starts only once it is in its
    # Container, or a launcher, such as a virtual environment's, could start a child outside.
    SPAWN_OPTIONS: dict[str, Any] = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | _CREATE_SUSPENDED
    }

    class Container:
        """A job object, which Windows empties when its last handle closes."""

        def __init__(self, pid: int) -> None:
            self._job = ctypes.c_void_p(_KERNEL.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = _KILL_ON_CLOSE | _NO_CRASH_DIALOG
            _KERNEL.SetInformationJobObject(
                self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)
            )
            self._first = ctypes.c_void_p(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            _KERNEL.AssignProcessToJobObject(self._job, self._first)
            self.resume(pid)

        def suspend(self, worker_pid: int) -> None:
            with suppress(psutil.Error):
                psutil.Process(worker_pid).suspend()

        def resume(self, worker_pid: int) -> None:
            with suppress(psutil.Error):
                psutil.Process(worker_pid).resume()

        def kill(self) -> None:
            _KERNEL.TerminateJobObject(self._job, 1)
            _KERNEL.TerminateProcess(self._first, 1)  # in case a sandbox kept it out of the job

        def release(self) -> None:
            """Wait for the processes to exit, since their files cannot be deleted until then."""
            deadline = time.monotonic() + _EXIT_TIMEOUT
            while self._active_processes() and time.monotonic() < deadline:
                time.sleep(0.005)
            _KERNEL.CloseHandle(self._first)
            _KERNEL.CloseHandle(self._job)

        def _active_processes(self) -> int:
            counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
            _KERNEL.QueryInformationJobObject(
                self._job, _ACCOUNTING, counts, ctypes.sizeof(counts), None
            )
            return int(counts[10])

else:
    SPAWN_OPTIONS: dict[str, Any] = {"start_new_session": True}

    class Container:
        """A process group, and a shell that kills it when our end of a pipe closes.

        A suspended or hung worker cannot notice by itself that its parent has died.
        """

        def __init__(self, pid: int) -> None:
            self._group = pid
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", f"read _; kill -s KILL -- -{pid}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            with suppress(OSError):  # when memory runs out, Linux is to take the worker first
                Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

        def suspend(self, worker_pid: int) -> None:
            self._signal(signal.SIGSTOP)

        def resume(self, worker_pid: int) -> None:
            self._signal(signal.SIGCONT)

        def kill(self) -> None:
            strays = []  # children that left the group
            with suppress(psutil.Error):
                strays = psutil.Process(self._group).children(recursive=True)
            self._signal(signal.SIGKILL)
            for stray in strays:
                with suppress(psutil.Error):
                    stray.kill()

        def release(self) -> None:
            self._guard.kill()
            self._guard.communicate()

        def _signal(self, number: int) -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, number)
