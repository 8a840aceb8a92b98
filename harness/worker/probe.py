"""Implement the `probe` task: list a runtime's devices, and run a real kernel on each."""

import platform
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.protocol.backend import Backend, Device
from harness.protocol.channel import Channel
from harness.protocol.failures import describe
from harness.protocol.job import Job
from harness.worker.main import load_backend


def perform(job: Job, channel: Channel) -> None:
    backend = load_backend(job)
    runtime = {
        "version": backend.version(),
        "installed_bytes": _installed_bytes(job.package),
        "architecture": platform.machine(),
    }
    for kind in job.devices:
        channel.announce("probe")
        try:
            devices = [_tried(backend, kind, device) for device in backend.devices(kind)]
        except Exception as error:
            channel.send("device", found=[], problem=describe(error), **runtime)
        else:
            channel.send("device", found=devices, **runtime)


def _tried(backend: type[Backend], kind: str, device: Device) -> dict[str, Any]:
    try:
        backend.try_kernel(kind, device)
    except Exception as error:
        return {**asdict(device), "problem": describe(error)}
    return asdict(device)


def _installed_bytes(package: str) -> int | None:
    """Return the size of a runtime's own package, without its dependencies."""
    folders = getattr(import_module(package), "__path__", [])
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return sum(file.stat().st_size for file in files) or None
