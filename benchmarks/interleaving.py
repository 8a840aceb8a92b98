"""Does interleaving change a figure?

This machine drifts too much to compare separate runs. So each turn is made long: its first run
is what a turn measures, and a run 100 ms later is what the same process gives when alone.
"""

import math
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from common import CPU_TARGETS, prepared, ratio, save_onnx, started

from harness.loads.single_stream.spec import warmup_ns
from harness.protocol.load import Turn

TURNS = 150
ALONE_AFTER_MS = 100


def convolutions(folder: Path, layers: int, size: int) -> Path:
    body = " ".join(
        f"c{n} = Conv <pads = [1,1,1,1]> (x{n}, w{n})  x{n + 1} = Relu(c{n})" for n in range(layers)
    )
    shape = f"float[1,64,{size},{size}]"
    random = np.random.default_rng(0)
    weights = {
        f"w{n}": random.standard_normal((64, 64, 3, 3), np.float32) / 17 for n in range(layers)
    }
    text = f"m ({shape} x0) => ({shape} x{layers}) {{ {body} }}"
    return save_onnx(folder / f"convolutions-{layers}.onnx", text, **weights)


def compare(model: object, about_ms: float, targets: list[str]) -> None:
    runs = math.ceil(ALONE_AFTER_MS / about_ms) + 1
    work = prepared(model, targets, runs=1 + TURNS * runs, average_last=TURNS * runs)
    with ExitStack() as processes:
        trials = []
        for cell in work.cells:
            trials.append(trial := processes.enter_context(started(work, cell)))
            trial.first_run()
            trial.interleaved = True
        for trial in trials * TURNS:
            trial.run(Turn(runs, warmup_ns(trial, 1)))
        for trial in trials:
            samples = trial.finish(round=0, block=None)[0].samples_ns[1:]
            first, last = samples[::runs][5:], samples[runs - 1 :: runs][5:]
            print(
                f"{statistics.median(last) / 1e6:7.2f} ms on {trial.cell.target.label:<13}"
                f"interleaved over alone: {ratio(first, last)} (goal: within 3%)"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for layers, size, about_ms in ((1, 13, 0.1), (4, 23, 1), (16, 32, 7)):
            compare(str(convolutions(Path(scratch), layers, size)), about_ms, CPU_TARGETS[1:])
    compare("efficientnet_b4", 50, CPU_TARGETS)
