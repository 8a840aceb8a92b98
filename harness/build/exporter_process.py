"""Run the tasks of build/requests.py in an exporter process, and write their answers."""

import gc
import json
import sys
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name

from pydantic import BaseModel

from harness.build.requests import ExporterJob, FindRankings, Rankings, Request
from harness.protocol.channel import Channel
from harness.quality.ties import rankings
from harness.registry import formats
from harness.worker.tensors import read_group


def main(folder: Path) -> None:
    channel = Channel()
    with channel.reporting_errors():
        for _ in chain(["the first job"], channel.commands()):
            job = ExporterJob.model_validate(json.loads((folder / "job.json").read_bytes()))
            sys.path += job.libraries
            channel.announce(job.task.kind)
            answer = perform(job.task, job.out)
            (job.out / "answer.json").write_text(answer.model_dump_json(), encoding="utf-8")
            gc.collect()  # a model's memory, before the next is read
            channel.send("result")


def perform(task: Request, out: Path) -> BaseModel:
    """Import a task's function only now and call it, so ONNX tasks never import PyTorch."""
    answer: BaseModel = resolve_name(task.function)(task, out)
    return answer


def find_rankings(task: FindRankings, out: Path) -> Rankings:
    """Find the outputs that are top-k or sort indices, using the format's own function."""
    selections = resolve_name(str(formats()[task.format].selections))(task)
    by_batch = []
    for batch in task.batches:
        inputs = read_group([tensor.model_dump() for tensor in batch.inputs])
        by_batch.append(rankings(selections(inputs), batch.reference, out) if selections else [])
        for ranking in by_batch[-1]:
            ranking.scores.file = ranking.scores.file.relative_to(out)
    return Rankings(by_batch=by_batch)
