"""What several benchmarks share."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

from harness.build.cells import PreparedCell, PreparedColumn
from harness.build.exporter import Exporter
from harness.build.models import describe_model
from harness.build.prepare import prepare_column
from harness.engine.called import ServedTrial
from harness.engine.checks import CellChecks
from harness.engine.plan import plan_columns
from harness.engine.trial import RunningTrial
from harness.executors.local import LocalExecutor
from harness.matrix.reading import load_matrix
from harness.results.records import Trial
from harness.system.cache import Cache
from harness.system.progress import Progress

ROOT = Path(__file__).parent.parent
HARNESS = [sys.executable, "-m", "harness"]
CPU_TARGETS = ["torch-cpu", "ort-cpu", "openvino-cpu"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # of the process itself, without its children


def cost_of(*command: object, exit_code: int = 0, env: dict[str, str] | None = None) -> Cost:
    start, peak = time.perf_counter(), 0
    quiet = subprocess.DEVNULL
    with psutil.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, env=env) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.01 if time.perf_counter() - start < 2 else 0.1)
    if process.returncode != exit_code:
        raise SystemExit(f"exit {process.returncode}: {command}")
    return Cost(time.perf_counter() - start, peak * 1024 / 1e6)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The geometric mean of paired ratios, and its standard error."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{math.exp(statistics.fmean(logs)):.3f} +- {error:.3f}"


def save_onnx(path: Path, text: str, **weights: Any) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path


def one_node(folder: Path) -> Path:
    text = "one_node (float[1,16] x) => (float[1,16] y) { y = Relu(x) }"
    return save_onnx(folder / "one_node.onnx", text)


def prepared(
    model: object, targets: Sequence[object], batch: int = 1, **keys: Any
) -> PreparedColumn:
    """A column, exported and ready for workers."""
    sizes = {"batch_sizes": [batch]} if batch != 1 else {}
    matrix = load_matrix({"models": [model], "targets": list(targets), **sizes, **keys})
    exporter = Exporter(Cache(), Progress(), matrix.settings.timeout)
    described = describe_model(matrix, matrix.models[0], exporter)
    survey = LocalExecutor(exporter.progress).survey(matrix.targets)[0]
    cells = plan_columns(matrix, {described.label: described}, survey)[0].cells
    if refused := [cell.failure for cell in cells if cell.failure]:
        raise SystemExit(refused[0].reason)
    column, errors = prepare_column(exporter, matrix.settings, described, cells)
    for error in errors.values():
        raise error
    return column


def started(column: PreparedColumn, cell: PreparedCell) -> RunningTrial:
    kind = ServedTrial if cell.target.served else RunningTrial
    return kind(cell, CellChecks(column), 0, Cache(), Progress())


def lone_trial(column: PreparedColumn) -> Trial:
    """Make one trial of a column's only cell."""
    [cell] = column.cells
    with started(column, cell) as trial:
        trial.first_run()
        while trial.take_turn():
            pass
        return trial.finish(round=0, block=None)[0]
