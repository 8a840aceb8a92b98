"""The least that the main job's question takes: one export, and 20 runs a cell, unchecked."""

import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import openvino
import torch
import torchvision


def mean_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * float(np.mean(times[-10:]))


def main(file: str) -> None:
    torch.set_grad_enabled(False)
    module, example = torchvision.models.efficientnet_b4().eval(), torch.rand(1, 3, 224, 224)
    axes = {"x": {0: "batch"}}
    torch.onnx.export(module, (example,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    for batch in (1, 4):
        x = np.random.default_rng(0).random((batch, 3, 224, 224), np.float32)
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        compiled = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        cells = {
            "torch": partial(module, torch.from_numpy(x)),
            "ort": partial(session.run, None, {"x": x}),
            "openvino": partial(compiled, x),
        }
        for name, run in cells.items():
            print(f"{name}, batch {batch}: {mean_ms(run):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/model.onnx")
