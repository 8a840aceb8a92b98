"""The exporter's entry point: do one task, and write its answer."""

import importlib
import json
import os
from pathlib import Path

from pydantic import BaseModel

from harness.protocol.channel import Channel
from harness.tasks import Describe, ExporterJob, Task

# Imported on demand, so that a task on an ONNX file never pays for PyTorch.
_DESCRIBERS = {
    "onnx": "formats.onnx.files",
    "openvino": "formats.ir.files",
    "op": "sources.operators.describe",
    "circle": "formats.circle.describe",
}
_PERFORMERS = {
    "weights": ("formats.torch.weights", "make"),
    "inputs": ("inputs.generate", "make"),
    "onnx": ("formats.onnx.export", "export"),
    "reshape": ("formats.onnx.files", "reshape"),
    "convert": ("runtimes.ort.convert", "convert"),
    "circle": ("formats.circle.describe", "export"),
}
_TELEMETRY_OFF = (
    "ORT_DISABLE_TELEMETRY",
    "OPENVINO_TELEMETRY_OPTOUT",
    "HF_HUB_DISABLE_TELEMETRY",
)


def main(folder: Path) -> None:
    channel = Channel()
    with channel.reporting_errors():
        job = ExporterJob.model_validate(json.loads((folder / "job.json").read_bytes()))
        channel.announce(job.task.task)
        answer = perform(job.task, job.out)
        (job.out / "answer.json").write_text(answer.model_dump_json(), encoding="utf-8")
        channel.send("result")


def perform(task: Task, out: Path) -> BaseModel:
    os.environ.update(dict.fromkeys(_TELEMETRY_OFF, "1"))
    module, function = _route(task)
    performer = getattr(importlib.import_module(f"harness.{module}"), function)
    answer: BaseModel = performer(task, out)
    return answer


def _route(task: Task) -> tuple[str, str]:
    if not isinstance(task, Describe):
        return _PERFORMERS[task.task]
    if task.model.huggingface and task.model.format == "onnx":
        return "formats.onnx.files", "describe"
    return _DESCRIBERS.get(task.model.source, "formats.torch.describe"), "describe"
