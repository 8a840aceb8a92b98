"""Start a worker, and do the task that its job names."""

import importlib
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.channel import Channel
from harness.protocol.failures import UnavailableError, one_line
from harness.protocol.job import Job


def main(folder: Path) -> None:
    channel = Channel()
    with channel.reporting_errors():
        job = Job.read(folder)
        with channel.timed("import"):  # this brings NumPy, which a deployment imports too
            task = importlib.import_module(f"harness.worker.{job.task}")
        while task.perform(job, channel):
            job = Job.read(folder)


def load_backend(job: Job) -> type[Backend]:
    """Import the job's backend, or raise UnavailableError if the runtime is not installed."""
    try:
        backend: type[Backend] = load(job.backend)
    except (ImportError, OSError) as error:
        reason = f"{job.package} cannot be imported: {one_line(error)}"
        raise UnavailableError(reason, f"pip install {job.package}") from error
    return backend


def load(place: str) -> Any:
    """Import "module:attribute". Using pkgutil for this would slow every cold start."""
    module, _, attribute = place.partition(":")
    return getattr(import_module(module), attribute)
