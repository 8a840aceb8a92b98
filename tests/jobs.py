"""A worker's job, with its settings resolved as the orchestrator would."""

from dataclasses import asdict
from pathlib import Path

from harness import registry
from harness.build.workers import backend_fields
from harness.matrix.targets import Target
from harness.protocol.job import Job, Model
from harness.protocol.runtime import CellSpec
from harness.worker.main import load_backend


def job_data(
    runtime, device="cpu", *, model=None, groups=(), mode="full", runs=1, concurrency=None, **cell
):
    """`cell` holds further fields of a CellSpec."""
    load = Target(runtime=runtime, concurrency=concurrency).load
    spec = CellSpec(device, clients=load.clients, inference_only=mode != "full", **cell)
    return {
        "task": "measure",
        **backend_fields(runtime),
        "settings": registry.resolve(runtime, spec),
        "scenario": {"name": load.name, "driver": load.driver, **asdict(load)},
        "mode": mode,
        "runs": runs,
        "model": asdict(model or Model()),
        "groups": list(groups),
    }


def job_of(*target, folder=Path(), **keys):
    return Job.from_data(folder, job_data(*target, **keys))


def backend_of(*target, **keys):
    job = job_of(*target, **keys)
    return load_backend(job)(job)
