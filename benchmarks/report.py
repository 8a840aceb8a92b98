"""The time, memory and size of `harness report`. Usage: report.py [--quick]"""

import importlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
REPEATS = 1 if "--quick" in sys.argv else 3
TARGETS = [
    f"{runtime}-{device}"
    for runtime in ("torch", "ort", "openvino")
    for device in ("cpu", "cpu-t1", "cpu-t2", "cuda")
][:10]

sys.path.insert(0, str(ROOT / "tests"))
journals = importlib.import_module("journals")


def machine(folder: Path, number: int, models: int, batches: list[int], targets: list[str]) -> Path:
    """A journal of five trials a cell, with as much noise in each run as real ones have."""
    run, noise = journals.Synthetic(f"machine {number}", trials=5), random.Random(number)
    for model in range(models):
        for batch in batches:
            for target in targets:
                ms = batch * noise.uniform(5, 50)
                run.cell(target, ms, f"net{model}", batch)
                for trial in run.records[-5:]:
                    trial.samples_ns[:] = [round(ms * noise.gauss(1e6, 5e4)) for _ in range(20)]
    written: Path = run.write(folder / f"{number}-{models}-{len(targets)}")
    return written


def report(folders: list[Path], scratch: Path) -> tuple[float, float, float]:
    """Seconds, peak MB, and the MB of the page."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "harness", "report", *map(str, folders), "--out", str(out)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e6, (out / "report.html").stat().st_size / 1e6


def main(scratch: Path) -> None:
    fleet = [machine(scratch, number, 5, [1, 4], TARGETS) for number in range(20)]
    cases = {
        "full": [machine(scratch, 0, 1, [1, 4, 128], TARGETS[:8])],
        "200": fleet[:2],
        "2000": fleet,
    }
    if (example := ROOT / "results" / "example").exists():
        cases["example"] = [example]
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for _ in range(REPEATS):
        for name, folders in cases.items():
            found[name].append(report(folders, scratch))
    median = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)]
        for name, runs in found.items()
    }
    titles = {"example": "the shipped matrix", "full": "the same with all 24 cells measured"}
    for name in (name for name in titles if name in median):
        seconds, _, size = median[name]
        print(f"{titles[name]}: {seconds:.1f} s (goal: under 3), {size:.2f} MB (goal: under 1)")
    seconds, peak, size = median["2000"]
    print(f"2,000 cells from 20 machines: {seconds:.1f} s (goal: under 20)")
    print(f"  peak memory {peak:.0f} MB (goal: under 500), and a page of {size:.1f} MB")
    times, memory, _ = (a / b for a, b in zip(median["2000"], median["200"], strict=True))
    print(
        f"  against 200 cells: {times:.1f}x the time, {memory:.1f}x the memory (goal: at most 12)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
