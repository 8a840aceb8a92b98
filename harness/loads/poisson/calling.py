"""Drive Poisson arrivals at a server. The whole trial is one turn."""

import itertools
import math
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np
import psutil

from harness.loads.poisson.capacity import bisected_rate, confirmed, p99
from harness.loads.poisson.serving import arrivals
from harness.loads.poisson.spec import attempt_length
from harness.worker.caller import Caller, Calls

_PILOT_NS = 1_000_000_000
_MOST_CLIENTS = 1024
_FEWEST_IN_ATTEMPT, _ENOUGH, _ENOUGH_SECONDS = 20, 100, 2
_STILL_GAINING = 1.15  # with twice the clients


def take_turn(caller: Caller, amount: int, warmup_ns: int) -> dict[str, Any]:
    keys, seeds, server_cpu = caller.job.scenario, itertools.count(), list[float | None]([None])

    def attempt(rate: float, share: float = 1) -> Calls:
        seed, count = f"{keys['seed']} {next(seeds)}", attempt_length(keys, rate, share)
        if keys["rate"] == "max":  # a short attempt rarely meets a queue, and so flatters the rate
            count = max(count, _FEWEST_IN_ATTEMPT, min(_ENOUGH, round(_ENOUGH_SECONDS * rate)))
        before = _server_seconds(caller)
        made: Calls = caller.run(caller.paced(arrivals(rate, count, seed), seed, keys["max_p99"]))
        spent = before and (_server_seconds(caller) or before) - before
        server_cpu[0] = spent and 1e3 * spent / len(made.calls)
        return made

    def holds(rate: float, made: Calls) -> bool:
        return _meets(caller, made) and not _is_overloaded(made)

    # Every worker of the server gets requests, so that none is cold.
    caller.run(caller.closed_loop(caller.job.settings["clients"], 0, warmup_ns))
    if (rate := keys["rate"]) != "max":
        made = attempt(rate)
        met = not _is_overloaded(made)
    elif _usually_meets(caller, made := caller.run(caller.closed_loop(1, 0, _PILOT_NS, 5))):
        rate = bisected_rate(attempt, holds, _saturation(caller))
        rate, made, met = confirmed(attempt, holds, rate)
    else:
        met = False
    caller.made, answered = made, [call for call in made.calls if not call.failure]
    service_ms = [
        call.reported["preprocess"] + call.reported["model"]
        if call.reported
        else (call.ended - call.started) / 1e6
        for call in answered
    ]
    return {
        "requests_per_s": rate if met and keys["rate"] == "max" else None,
        "pacing": {
            "achieved_rate": len(answered) / made.wall_ns * 1e9,
            "service_ms": fmean(service_ms or [0]),
            "cpu_ms": server_cpu[0],
            "overloaded": not met,
        },
    }


def _meets(caller: Caller, made: Calls) -> bool:
    keys = caller.job.scenario
    enough = caller.within_limits(made).mean() >= keys["share"]
    in_time = p99(made.latencies) <= (keys["max_p99"] or math.inf) * 1e6
    return bool(enough and in_time and not made.failed)


def _usually_meets(caller: Caller, alone: Calls) -> bool:
    """Say whether a typical request meets the limits when it has the server to itself."""
    in_time = np.median(alone.latencies) <= (caller.job.scenario["max_p99"] or math.inf) * 1e6
    return bool(in_time and caller.within_limits(alone).mean() >= 0.5 and not alone.failed)


def _is_overloaded(made: Calls) -> bool:
    """Say whether the queue grew throughout: at the end, not even the luckiest request is quick."""
    quarter, latencies = len(made.calls) // 4, made.latencies
    has_grown = quarter >= 3 and latencies[-quarter:].min() > 2 * np.median(latencies[:quarter])
    return made.gave_up or bool(has_grown)


def _saturation(caller: Caller) -> float:
    """Find the most requests a second, by doubling the clients for as long as that gains."""
    settings, best = caller.job.settings, 0.0
    clients, most = settings["clients"], settings.get("most_in_flight") or _MOST_CLIENTS
    while True:
        rate = caller.run(caller.closed_loop(min(clients, most), 0, _PILOT_NS)).requests_per_s
        if rate < best * _STILL_GAINING or clients >= most:
            return float(max(rate, best, 1e-3))
        clients, best = 2 * clients, rate


def _server_seconds(caller: Caller) -> float | None:
    """Return the CPU time of our own server's processes."""
    with suppress(KeyError, psutil.Error):
        server = psutil.Process(caller.job.settings["server_pid"])
        return float(
            sum(sum(p.cpu_times()[:2]) for p in (server, *server.children(recursive=True)))
        )
    return None
