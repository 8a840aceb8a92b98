"""Read this process's resident memory from the operating system, with no library."""

import ctypes
import os
import sys
from pathlib import Path

if sys.platform == "win32":

    def resident() -> tuple[int, int]:
        """Return the current and the peak resident bytes."""
        # PROCESS_MEMORY_COUNTERS: two DWORDs, then sizes led by the peak and present working set.
        counters = (ctypes.c_size_t * 9)()
        this_process = ctypes.c_void_p(-1)
        ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo(
            this_process, counters, ctypes.sizeof(counters)
        )
        return counters[2], counters[1]

elif sys.platform == "darwin":
    import resource

    _PROC_PIDTASKINFO = 4

    def resident() -> tuple[int, int]:
        """Return the current and the peak resident bytes."""
        info = (ctypes.c_uint64 * 12)()  # proc_taskinfo: the virtual size, then the resident one
        ctypes.CDLL(None).proc_pidinfo(
            os.getpid(), _PROC_PIDTASKINFO, ctypes.c_uint64(0), info, ctypes.sizeof(info)
        )
        return info[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

else:

    def resident() -> tuple[int, int]:
        """Return the current and peak resident bytes. ru_maxrss would include the parent's."""
        lines = Path("/proc/self/status").read_bytes().splitlines()
        kib = {line[:5]: int(line.split()[1]) for line in lines if line.startswith(b"Vm")}
        return kib[b"VmRSS"] * 1024, kib[b"VmHWM"] * 1024
