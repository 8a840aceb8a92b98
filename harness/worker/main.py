"""A worker's entry point: do the task that the job names."""

import importlib
from pathlib import Path

from harness.protocol.channel import Channel
from harness.protocol.job import Job


def main(folder: Path) -> None:
    channel = Channel()
    with channel.reporting_errors():
        job = Job.read(folder)
        with channel.timed("import"):  # this brings NumPy, which a deployment imports too
            task = importlib.import_module(f"harness.worker.{job.task}")
        task.perform(job, channel)
