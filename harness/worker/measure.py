"""The `measure` task: load and prepare a model, then run it as the orchestrator commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.protocol.backend import Backend
from harness.protocol.channel import Channel
from harness.protocol.job import Job
from harness.protocol.tensors import Array
from harness.worker.driver import Driver
from harness.worker.loop import Loop, infer
from harness.worker.main import load, load_backend
from harness.worker.memory import resident
from harness.worker.tensors import read_group, write


def perform(job: Job, channel: Channel) -> None:
    rss: dict[str, int] = {}
    with channel.timed("import"):
        driver_class: type[Driver] = load(job.scenario["driver"])
        backend = driver_class.adapt(load_backend(job)(job))
    rss["baseline"] = resident()[0]
    with backend.explaining(), backend.thread_context():
        for phase, step in (("load", backend.load), ("prepare", backend.prepare)):
            with channel.timed(phase):
                step()
            rss[phase] = resident()[0]
        groups = [read_group(group) for group in job.groups]
        loop = Loop(backend, groups)
        channel.announce("first_run")
        loop.run(1, 0)
        channel.phases_ns["first_run"] = loop.total_ns[0]
        channel.send("ready", cycle_ns=loop.last_cycle_ns())

        channel.announce("execute")
        driver = driver_class(backend, groups, loop)
        for command, *numbers in channel.commands():
            if command == "finish":
                break
            driver.run(*map(int, numbers))
            channel.send("turn", cycle_ns=loop.last_cycle_ns(), rss=resident()[0])
        else:
            return  # the orchestrator is gone
        rss["execute"], rss["peak"] = resident()

        channel.announce("finish")
        measured = driver.measurement()
        (job.folder / "samples.bin").write_bytes(measured.total_ns)
        if measured.execute_ns and (job.inference_only or "io" not in backend.combined):
            (job.folder / "execute.bin").write_bytes(measured.execute_ns)
        channel.send(
            "result",
            phases_ns=channel.phases_ns,
            rss_bytes=rss,
            **measured.facts,
            outputs=_write_outputs(measured.last_loop, job.folder),
            **_read_back(backend),
        )
        channel.announce("check")
        for command, *_ in channel.commands():
            request = json.loads((job.folder / "batch.json").read_bytes())
            if command == "infer_many":
                channel.send("outputs", batches=_infer_many(backend, request, job.folder))
            else:
                outputs = infer(backend, read_group(request))
                channel.send("outputs", outputs=_write(outputs, job.folder, "batch"))


def _infer_many(backend: Backend, request: dict[str, Any], folder: Path) -> list[list[Any]]:
    """Run one batch after another into `outputs.bin`, and return its arrays' types and shapes."""
    inputs, size, wanted = read_group(request["inputs"]), request["batch_size"], request["output"]
    batches: list[list[Any]] = []
    with (folder / "outputs.bin").open("wb") as file:
        for start in range(0, request["inputs"][0]["shape"][0], size):
            batch = {name: array[start : start + size] for name, array in inputs.items()}
            outputs = [array for _, array in infer(backend, batch)]
            batches.append([])
            for output in outputs if wanted is None else [outputs[wanted]]:
                array = output.astype(str) if output.dtype == object else output
                file.write(array.tobytes())
                batches[-1].append([array.dtype.str, array.shape])
    return batches


def _write_outputs(loop: Loop, folder: Path) -> list[list[dict[str, Any]]]:
    written = {group: _write(outputs, folder, group) for group, outputs in loop.outputs()}
    return [written[group] for group in sorted(written)]


def _write(outputs: list[tuple[str, Array]], folder: Path, stem: object) -> list[dict[str, Any]]:
    return [
        write(name, array, folder / f"output-{stem}-{number}.bin")
        for number, (name, array) in enumerate(outputs)
    ]


def _read_back(backend: Backend) -> dict[str, Any]:
    return {
        "actual": {**asdict(backend.read_back()), "host": "python", "version": backend.version()},
        "combined": backend.combined,
        "device_memory_bytes": backend.device_memory(),
    }
