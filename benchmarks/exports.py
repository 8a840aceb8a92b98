"""Does the quick export run as fast as torch.export's? Both are interleaved on each runtime."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
import torchvision
from common import prepared, ratio

MODELS = ("efficientnet_b4", "resnet18", "mobilenet_v3_small", "convnext_tiny")
PAIRS = 60


def runners(file: Path, x: Any) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 1)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    model = openvino.Core().read_model(file)
    model.reshape(x.shape)
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {"ort": lambda: session.run(None, {"input": x}), "openvino": lambda: compiled(x)}


def seconds(run: Any) -> float:
    run()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(name: str, folder: Path) -> None:
    [cell] = prepared(name, ["ort-cpu"]).cells
    assert cell.artifact.path
    module, other = torchvision.models.get_model(name).eval(), folder / f"{name}.onnx"
    [weights] = Path(os.environ["HARNESS_CACHE"]).glob("*/*/weights.pt")
    module.load_state_dict(torch.load(weights))
    torch.onnx.export(
        module, (torch.rand(2, 3, 224, 224),), other, input_names=["input"], opset_version=18,
        dynamic_shapes=({0: "batch"},), verbose=False,
    )  # fmt: skip
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    ours, theirs = runners(cell.artifact.path, x), runners(other, x)
    for runtime in ours:
        pairs = [(seconds(ours[runtime]), seconds(theirs[runtime])) for _ in range(PAIRS)]
        print(f"{name} on {runtime}: {ratio(*zip(*pairs, strict=True))} (goal: 1)", flush=True)


if __name__ == "__main__":
    for model_name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HARNESS_CACHE"] = scratch
            compare(model_name, Path(scratch))
