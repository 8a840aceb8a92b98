"""The figures of `pick` and `compare`. Usage: decide.py [answer] [gate] [resnet50] [--quick]"""

import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import lone_trial, prepared, ratio, save_onnx

from harness.build.cells import PreparedColumn
from harness.results import journal
from harness.results.changes import changes
from harness.results.records import CellRecord, Gate, Planned, Record, Trial, WorkloadRecord
from harness.results.summary import load

QUICK = "--quick" in sys.argv


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def measure(out: Path, **matrix: Any) -> Path:
    file = out.with_suffix(".yaml")
    file.write_text(json.dumps(matrix))
    python("-m", "harness", "run", file, "--out", out)
    return out


def product(folder: Path, layers: int) -> dict[str, str]:
    """A model whose time is proportional to `layers`."""
    nodes = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Tanh(m{n})" for n in range(layers))
    text = f"net (float[256,512] x0) => (float[256,512] x{layers}) {{ {nodes} }}"
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32) / 23
    return {"name": "net", "onnx": save_onnx(folder / f"net{layers}.onnx", text, w=weights).name}


def answer(folder: Path) -> None:
    """One real cell's records, copied with noise into 10 models of 10 targets."""
    real = measure(folder / "one", models=[product(folder, 1)], targets=["ort-cpu"], trials=5)
    records: list[Record] = []
    for record in journal.read(real):
        if isinstance(record, WorkloadRecord):
            records += [record.replace(model=f"net{n}") for n in range(10)]
        elif isinstance(record, Planned | Trial):
            records += [_copied(record, *names) for names in itertools.product(range(10), repeat=2)]
        elif not isinstance(record, CellRecord):
            records.append(record)
    with journal.Journal(folder) as written:
        written.append(*records)
    for command in (("pick", folder), ("compare", folder, folder)):
        seconds = []
        for _ in range(1 if QUICK else 5):
            start = time.perf_counter()
            python("-m", "harness", *command)
            seconds.append(time.perf_counter() - start)
        print(f"{command[0]}, 100 cells: {statistics.median(seconds):.2f} s (goal: under 1 s)")


def _copied(record: Planned | Trial, model: int, target: int) -> Record:
    update: dict[str, object] = {"model": f"net{model}", "target": f"target{target}"}
    if isinstance(record, Trial):
        factor = random.lognormvariate(target / 20, 0.03)
        update["id"] = f"{record.id}-{model}-{target}"
        update["samples_ns"] = [round(sample * factor) for sample in record.samples_ns]
    return record.replace(**update)


def gate(folder: Path) -> None:
    """Repeats of one matrix, and of one with twice the layers, in every pairing."""
    usual: list[Path] = []
    doubled: list[Path] = []
    for number in range(3 if QUICK else 10):
        layers, runs = (4, doubled) if number % 3 == 2 else (2, usual)
        models, targets = [product(folder, layers)], ["ort-cpu", "openvino-cpu"]
        runs.append(measure(folder / f"run{number}", models=models, targets=targets, trials=5))
    old, new = [load(run) for run in usual], [load(run) for run in doubled]
    alarms = [changes(a, b, Gate(fail_above=0.1)).failed for a, b in itertools.permutations(old, 2)]
    caught = [
        cell.verdict == "regression"
        for a, b in itertools.product(old, new)
        for cell in changes(a, b, Gate(fail_above=0.1)).cells
    ]
    print(f"false alarms: {sum(alarms)} of {len(alarms)} pairs of runs (goal: at most 1 in 20)")
    print(f"cells caught at twice the work: {sum(caught)} of {len(caught)} (goal: 9 in 10)")


def resnet50(folder: Path) -> None:
    """The picked stack against default PyTorch, and its script against the grid."""
    models = [{"name": "resnet50", "timm": "resnet50.a1_in1k"}]
    lowered = {"runtime": ["ort", "openvino"], "precision": ["fp32", "int8"]}
    trials = 1 if QUICK else 3
    run = measure(folder / "run", models=models, targets=["torch-cpu", lowered], trials=trials)
    results = load(run)
    default = results.cell(target="torch-cpu").adjusted_ms
    for number, budget in enumerate(("1e-2", "1")):
        out = folder / f"picked{number}"
        flags = "--max-error", budget, "--json", "--out", out
        [pick] = json.loads(python("-m", "harness", "pick", run, *flags))["picks"]
        gain = default / pick["adjusted_ms"]
        print(
            f"--max-error {budget}: {pick['target']} is {gain:.2f}x as fast "
            f"as torch-cpu, at error {pick['error']:.1e}"
        )
        spec = results.cell(target=pick["target"]).spec
        work = prepared(models[0], [{"runtime": spec.runtime, "precision": spec.precision}])
        pairs = [
            (float(python(out / "run.py").split()[0]), statistics.fmean(_kept_ms(work)))
            for _ in range(2 if QUICK else 8)
        ]
        print(f"  its script over a trial: {ratio(*zip(*pairs, strict=True))} (goal: within noise)")


def _kept_ms(work: PreparedColumn) -> list[float]:
    samples = lone_trial(work).samples_ns[-work.settings.average_last :]
    return [sample / 1e6 for sample in samples]


PARTS: dict[str, Callable[[Path], None]] = {"answer": answer, "gate": gate, "resnet50": resnet50}

if __name__ == "__main__":
    for name in [name for name in PARTS if name in sys.argv] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
