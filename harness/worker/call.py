"""Implement the `call` task: make a trial's requests of a server, over HTTP."""

import gc
import socket
import time
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil

from harness.protocol.channel import Channel
from harness.protocol.failures import CellError
from harness.protocol.job import Job
from harness.worker.caller import Caller, Calls
from harness.worker.main import load


def perform(job: Job, channel: Channel) -> None:
    take_turn, caller = load(job.scenario["driver"]), load(job.client)(job)
    gc.freeze()  # a full collection would be timed as the server's
    channel.send("waiting")
    commands = channel.commands()
    for pid in next(commands)[1:]:  # our own server's, which has just been started
        channel.announce("load")
        _await_server(caller.url, int(pid))
        job.settings["server_pid"] = int(pid)
    channel.announce("first_run")
    caller.run(caller.connect())
    caller.run(caller.in_turn(1, 0, caller.made))
    _fail_unless_answered(caller.made)
    channel.send("ready", cycle_ns=_last_cycle_ns(caller))

    channel.announce("execute")
    facts: dict[str, Any] = {}
    for command, *numbers in commands:
        if command == "finish":
            break
        facts = take_turn(caller, *map(int, numbers))
        channel.send("turn", cycle_ns=_last_cycle_ns(caller), rss=0)
    else:
        return  # the orchestrator is gone
    _fail_unless_answered(caller.made)
    for name, column in {"samples": caller.made.latencies, **caller.columns(caller.made)}.items():
        column.astype(np.int64).tofile(job.folder / f"{name}.bin")
    facts |= caller.facts()
    facts["calls"] = facts.get("calls", {}) | _facts_of(caller)
    channel.announce("check")
    channel.send("result", **facts, check=caller.run(caller.judge()))
    caller.run(caller.close())


def _await_server(url: str, pid: int) -> None:
    address = urlsplit(url)
    while psutil.pid_exists(pid):
        with socket.socket() as probe:
            if not probe.connect_ex((address.hostname, address.port)):
                return
        time.sleep(0.01)
    raise CellError("the server did not start")


def _fail_unless_answered(made: Calls) -> None:
    if len(made.failed) == len(made.calls):
        raise CellError(f"every request failed; the first: {made.calls[0].failure}")


def _last_cycle_ns(caller: Caller) -> int:
    return sum(call.ended - call.started for call in caller.made.calls[-len(caller.requests) :])


def _facts_of(caller: Caller) -> dict[str, Any]:
    made, keys = caller.made, caller.job.scenario
    # The means cover the same requests as the trial's figure, with the same weights.
    counted = [call for call in made.calls[keys["first_counted"] :] if call.reported]
    weights = [1 if keys.get("rate") else keys["weights"][call.group] for call in counted]
    names = counted[0].reported if counted else {}
    return {
        "requests": len(made.calls),
        "failed": len(made.failed),
        "first_failure": next((call.failure for call in made.failed), None),
        "client_cpu_ms": made.cpu_ns / len(made.calls) / 1e6,
        "client_busy": made.cpu_ns / made.wall_ns,
        "lateness_ms": np.percentile([call.late_ns for call in made.calls], 99) / 1e6,
        "reported": {n: fmean([call.reported[n] for call in counted], weights) for n in names},
    }
