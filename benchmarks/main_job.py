"""How soon the main job answers with an empty cache, against a bare script, in alternation."""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import HARNESS, ROOT, cost_of

from harness.system.processes.process import child_environment


def main_job(folder: Path) -> tuple[float, float]:
    """Return the seconds until the first `grid.md`, and until the end."""
    command = [*HARNESS, "run", "configs/matrix.yaml", "--out", str(folder / "out")]
    env = os.environ | {"HARNESS_CACHE": str(folder / "cache")}
    start, first, quiet = time.perf_counter(), None, subprocess.DEVNULL
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            if first is None and (folder / "out" / "grid.md").exists():
                first = time.perf_counter() - start
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"exit {process.returncode}: {command}")
    total = time.perf_counter() - start
    return first or total, total


def main(scratch: Path, repeats: int, keep: Path | None) -> None:
    compileall.compile_dir(ROOT / "harness", quiet=2)  # as an installation does
    script = Path(__file__).with_name("bare_script.py")
    firsts, totals, settled = [], [], 0
    for number in range(repeats):
        bare = cost_of(sys.executable, script, env=child_environment({})).seconds
        first, total = main_job(folder := scratch / str(number))
        results = json.loads((folder / "out" / "results.json").read_bytes())
        settled += all(pick["settled"] for pick in results["recommendations"])
        rounds = sorted({len(cell["trials"]) for cell in results["cells"]} - {0, 1})
        print(f"bare {bare:.1f} s; a figure at {first:.1f} s, the end at {total:.1f} s; {rounds=}")
        firsts.append(first / bare)
        totals.append(total / bare)
        if keep:
            shutil.copytree(folder / "out", keep / str(number))
    print(f"first figure {median(firsts):.2f} (goal: 1), whole {median(totals):.2f} (goal: 3.5)")
    print(f"settled in {settled} of {repeats} (goal: 2 of 3)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), arguments.repeats, arguments.keep)
