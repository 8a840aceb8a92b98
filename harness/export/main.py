"""The exporter's entry point: do one task, and write its answer."""

import importlib
import json
import os
from pathlib import Path

from pydantic import BaseModel

from harness.tasks import Describe, ExporterJob, Task
from harness.worker.channel import Channel

# Imported on demand, so that a task on an ONNX file never pays for PyTorch.
_DESCRIBERS = {
    "onnx": "onnx_files",
    "openvino": "ir_files",
    "op": "operators",
    "circle": "circle",
}
_PERFORMERS = {
    "weights": ("weights", "make"),
    "inputs": ("inputs", "make"),
    "onnx": ("to_onnx", "export"),
    "reshape": ("onnx_files", "reshape"),
    "convert": ("convert", "convert"),
    "circle": ("circle", "export"),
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
    performer = getattr(importlib.import_module(f"harness.export.{module}"), function)
    answer: BaseModel = performer(task, out)
    return answer


def _route(task: Task) -> tuple[str, str]:
    if not isinstance(task, Describe):
        return _PERFORMERS[task.task]
    if task.model.huggingface and task.model.format == "onnx":
        return "onnx_files", "describe"
    return _DESCRIBERS.get(task.model.source, "torch_sources"), "describe"
