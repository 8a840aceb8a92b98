"""How soon the shipped matrix gives its answer, against the first release at 8 trials."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from common import HARNESS, ROOT

_FIRST_RELEASE = "265caae"


def timed(checkout: Path, folder: Path, *flags: str) -> tuple[float, float]:
    """Seconds to the first `grid.md`, and to the end, with an empty cache."""
    command = [*HARNESS, "run", "configs/matrix.yaml", "--out", str(folder / "out"), *flags]
    env = os.environ | {"HARNESS_CACHE": str(folder / "cache"), "PYTHONPATH": str(checkout)}
    start, first, quiet = time.perf_counter(), None, subprocess.DEVNULL
    with subprocess.Popen(command, cwd=checkout, env=env, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            if first is None and (folder / "out" / "grid.md").exists():
                first = time.perf_counter() - start
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"exit {process.returncode}: {command}")
    total = time.perf_counter() - start
    return first or total, total


def main(scratch: Path, order: str, keep: Path | None) -> None:
    (released := scratch / "released").mkdir()
    archive = subprocess.check_output(["git", "archive", _FIRST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=released, check=True)
    before, ours = {}, {}
    for place, which in enumerate(order):
        folder = scratch / str(place)
        if which == "r":
            before[place] = timed(released, folder, "--trials", "8")[1]
            print(f"first release: {before[place]:.0f} s", flush=True)
            continue
        first, total = ours[place] = timed(ROOT, folder)
        found = json.loads((folder / "out" / "results.json").read_bytes())["recommendations"]
        picks = [f"{pick['target']}{'' if pick['settled'] else ' (not settled)'}" for pick in found]
        print(f"now: a figure at {first:.0f} s, the end at {total:.0f} s: {picks}", flush=True)
        if keep:
            shutil.copytree(folder / "out", keep / str(place))
    for place, (first, total) in ours.items():
        nearest = before[min(before, key=lambda other: abs(other - place))]
        first, total = first / nearest, total / nearest
        print(f"first figure {first:.2f} (goal: 0.25), whole {total:.2f} (goal: 0.5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--order", default="nrnnrnn", help="n is this checkout, r the first release"
    )
    parser.add_argument("--keep", type=Path, help="a folder for this checkout's results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), arguments.order, arguments.keep)
