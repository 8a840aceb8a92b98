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

    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.CreateJobObjectW.restype = _KERNEL.OpenProcess.restype = ctypes.c_void_p
    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x0101

    # In a group of its own, a worker does not see Ctrl-C.
    SPAWN_OPTIONS: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

    class Container:
        """A job object, which Windows empties when its last handle closes."""

        def __init__(self, pid: int) -> None:
            self._job = ctypes.c_void_p(_KERNEL.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = _KILL_ON_CLOSE
            _KERNEL.SetInformationJobObject(
                self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)
            )
            process = ctypes.c_void_p(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            _KERNEL.AssignProcessToJobObject(self._job, process)
            _KERNEL.CloseHandle(process)

        def suspend(self, worker_pid: int) -> None:
            with suppress(psutil.Error):
                psutil.Process(worker_pid).suspend()

        def resume(self, worker_pid: int) -> None:
            with suppress(psutil.Error):
                psutil.Process(worker_pid).resume()

        def kill(self) -> None:
            _KERNEL.TerminateJobObject(self._job, 1)

        def release(self) -> None:
            _KERNEL.CloseHandle(self._job)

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
