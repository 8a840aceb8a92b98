"""How much sooner 8 identical machines finish than one. Usage: fleet.py [--quick]

The machines are Dask workers on loopback, and their trials are scripted to sleep. The whole command
is timed, with its few seconds of start-up, so the columns must be long: this takes three minutes.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QUICK = "--quick" in sys.argv
MACHINES = 2 if QUICK else 8
COLUMN_SECONDS = 1 if QUICK else 18

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
fleets = importlib.import_module("fleets")
scripted = importlib.import_module("scripted")


def run(folder: Path, address: str, seconds: float) -> float:
    """The seconds that a matrix takes, with as many columns as the large fleet has machines."""
    matrix = {
        "models": [scripted.echo_model(folder)],
        "targets": [scripted.scripted(folder, "sleeper", sleep=seconds)],
        "batch_sizes": list(range(1, MACHINES + 1)),
        "runs": 2,
        "trials": 1,
    }
    (folder / "matrix.yaml").write_text(json.dumps(matrix))
    command = [sys.executable, "-m", "harness", "run", "matrix.yaml", "--scheduler", address]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def main(folder: Path) -> None:
    os.environ.update(HARNESS_CACHE=str(folder / "cache"), HARNESS_LOCK=str(folder / "lock"))
    with fleets.Fleet(folder / "fleet") as fleet:
        fleet.join("machine-1")
        run(folder, fleet.address, 0)  # neither side pays for the exports
        one = run(folder, fleet.address, COLUMN_SECONDS)
        fleet.join(*(f"machine-{number}" for number in range(2, MACHINES + 1)))
        run(folder, fleet.address, 0)  # nor for a new worker's imports
        many = run(folder, fleet.address, COLUMN_SECONDS)
    print(f"{MACHINES} columns of {COLUMN_SECONDS} s: {one:.1f} s on one machine")
    print(f"  {many:.1f} s on {MACHINES}: {one / many:.1f} times sooner (goal for 8: at least 6)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
