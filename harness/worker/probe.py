"""The `probe` task: list a runtime's devices, and run a real kernel on each."""

from dataclasses import asdict
from typing import Any

from harness.worker.backends import load_backend
from harness.worker.backends.base import Backend, Device
from harness.worker.channel import Channel
from harness.worker.failures import describe
from harness.worker.job import Job


def perform(job: Job, channel: Channel) -> None:
    backend = load_backend(job.runtime)
    for kind in job.devices:
        channel.announce("probe")
        try:
            found = [_tried(backend, job, kind, device) for device in backend.devices(kind)]
        except Exception as error:
            channel.send("device", version=backend.version(), found=[], problem=describe(error))
        else:
            channel.send("device", version=backend.version(), found=found)


def _tried(backend: type[Backend], job: Job, kind: str, device: Device) -> dict[str, Any]:
    try:
        backend.try_kernel(Job(job.folder, job.task, job.runtime, kind, device.index, "auto"))
    except Exception as error:
        return {**asdict(device), "problem": describe(error)}
    return asdict(device)
