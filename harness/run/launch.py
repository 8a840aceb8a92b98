"""How a target's processes are started."""

import sys
from dataclasses import dataclass

from harness.matrix.targets import Target
from harness.run.cache import Cache
from harness.run.process import BOOT, OWN_PYTHON, Launcher
from harness.run.progress import Progress


@dataclass(frozen=True)
class Launchers:
    probe: Launcher  # always the Python worker of the target's environment
    trial: Launcher


def launchers_for(target: Target, cache: Cache, progress: Progress) -> Launchers:
    """Raises StoppedError where the target's environment or host cannot be had."""
    python = OWN_PYTHON
    if target.python and target.python != sys.executable:
        python = Launcher((str(target.python), "-I", "-X", "utf8", str(BOOT)))
    return Launchers(python, python)
