"""The `probe` task: list a runtime's devices, and run a real kernel on each."""

from dataclasses import asdict
from typing import Any

from harness.protocol.backend import Backend, Device
from harness.protocol.channel import Channel
from harness.protocol.failures import describe
from harness.protocol.job import Job
from harness.worker.backends import installed_bytes, load_backend


def perform(job: Job, channel: Channel) -> None:
    backend = load_backend(job.runtime)
    runtime = {"version": backend.version(), "installed_bytes": installed_bytes(job.runtime)}
    for kind in job.devices:
        channel.announce("probe")
        try:
            found = [_tried(backend, job, kind, device) for device in backend.devices(kind)]
        except Exception as error:
            channel.send("device", found=[], problem=describe(error), **runtime)
        else:
            channel.send("device", found=found, **runtime)


def _tried(backend: type[Backend], job: Job, kind: str, device: Device) -> dict[str, Any]:
    try:
        backend.try_kernel(Job(job.folder, job.task, job.runtime, kind, device.index, "auto"))
    except Exception as error:
        return {**asdict(device), "problem": describe(error)}
    return asdict(device)
