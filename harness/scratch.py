"""Make temporary folders named after their process, so a later run can clear stale ones."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path


def prefix(purpose: str) -> str:
    return f"harness-{purpose}-{os.getpid()}-"


def until_exit(purpose: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=prefix(purpose)))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def clear_abandoned() -> None:
    import psutil  # an exporter in an environment of its own has none

    for folder in Path(tempfile.gettempdir()).glob("harness-*"):
        owner = re.fullmatch(r"harness-(?:job|task|cache)-(\d{1,9})-\w{8}", folder.name)
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(folder, ignore_errors=True)
