"""Implement the `measure` task: prepare a model, then run it as the orchestrator commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.protocol.backend import Backend
from harness.protocol.channel import Channel
from harness.protocol.job import Job
from harness.worker.loop import DUE, ENDED, FIRST_PART, STARTED, Client, Driver, Loop, Outputs
from harness.worker.main import load, load_backend
from harness.worker.memory import resident
from harness.worker.tensors import read_group, write


def perform(job: Job, channel: Channel) -> bool:
    """Return whether another job follows, which is so only for a reference."""
    rss: dict[str, int] = {}
    with channel.timed("import"):
        driver_class: type[Driver] = load(job.scenario["driver"])
        backend = load_backend(job)(job)
        client: Client = load(job.client)(backend)
    rss["baseline"] = resident()[0]
    with backend.explaining(), backend.thread_context():
        for phase, step in (("load", backend.load), ("prepare", client.prepare)):
            with channel.timed(phase):
                step()
            rss[phase] = resident()[0]
        loop = Loop(client, [read_group(group) for group in job.groups])
        channel.announce("first_run")
        loop.run(1, 0)
        channel.phases_ns["first_run"] = loop.rows[ENDED] - loop.rows[STARTED]
        channel.send("ready", cycle_ns=loop.last_cycle_ns())

        channel.announce("execute")
        driver = driver_class(loop)
        for command, *numbers in channel.commands():
            if command == "finish":
                break
            driver.run(*map(int, numbers))
            channel.send("turn", cycle_ns=loop.last_cycle_ns(), rss=resident()[0])
        else:
            return False  # the orchestrator is gone
        rss["execute"], rss["peak"] = resident()

        channel.announce("finish")
        _write_samples(driver, client, job.folder)
        channel.send(
            "result",
            phases_ns=channel.phases_ns,
            rss_bytes=rss,
            **driver.facts,
            **client.facts(loop.groups),
            outputs=_write_outputs(driver.checked, job.folder),
            **_read_back(backend),
        )
        channel.announce("check")
        for command, *_ in channel.commands():
            if command == "next":
                return True
            request = json.loads((job.folder / "batch.json").read_bytes())
            if command == "infer_many":
                channel.send("outputs", batches=_infer_many(client, request, job.folder))
            elif command == "sketch":
                channel.send("sketch", values=client.sketch(read_group(request)))
            else:
                outputs = client.infer(read_group(request))
                channel.send("outputs", outputs=_write(outputs, job.folder, "batch"))
    return False


def _write_samples(driver: Driver, client: Client, folder: Path) -> None:
    columns = np.frombuffer(driver.rows, np.int64).reshape(-1, FIRST_PART + client.parts).T
    parts = client.name_parts(columns[STARTED] - columns[DUE], *columns[FIRST_PART:])
    for name, column in {"samples": columns[ENDED] - columns[DUE], **parts}.items():
        column.tofile(folder / f"{name}.bin")


def _infer_many(client: Client, request: dict[str, Any], folder: Path) -> list[list[Any]]:
    """Run one batch after another into `outputs.bin`, and return its arrays' types and shapes."""
    inputs, size, wanted = read_group(request["inputs"]), request["batch_size"], request["outputs"]
    constants = read_group(request["constants"])
    batches: list[list[Any]] = []
    with (folder / "outputs.bin").open("wb") as file:
        for start in range(0, request["inputs"][0]["shape"][0], size):
            batch = {name: array[start : start + size] for name, array in inputs.items()}
            batches.append([])
            for output in client.answer({**batch, **constants}, wanted, **request["options"]):
                array = output.astype(str) if output.dtype == object else output
                file.write(array.tobytes())
                batches[-1].append([array.dtype.str, array.shape])
    return batches


def _write_outputs(loop: Loop, folder: Path) -> list[list[dict[str, Any]]]:
    written = {group: _write(outputs, folder, group) for group, outputs in loop.outputs()}
    return [written[group] for group in sorted(written)]


def _write(outputs: Outputs, folder: Path, stem: object) -> list[dict[str, Any]]:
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
