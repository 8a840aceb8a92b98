"""Drive a single stream of requests to a server."""

from typing import Any

from harness.worker.caller import Caller


def take_turn(caller: Caller, amount: int, warmup_ns: int) -> dict[str, Any]:
    caller.run(caller.in_turn(amount, warmup_ns, caller.made))
    return {}
