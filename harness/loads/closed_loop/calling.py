"""Drive a closed loop of requests to a server."""

from typing import Any

from harness.worker.caller import Caller


def take_turn(caller: Caller, amount: int, warmup_ns: int) -> dict[str, Any]:
    clients, least = (
        caller.job.scenario.get(k, 0) for k in ("concurrency", "least_in_closed_loop")
    )
    caller.made = caller.run(caller.closed_loop(clients, warmup_ns, amount, least))
    return {"requests_per_s": caller.made.requests_per_s}
