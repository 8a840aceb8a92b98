"""`harness devices`: probe every device of every runtime."""

from importlib.util import find_spec

from harness.matrix.targets import RUNTIMES, Target
from harness.results.records import Doubt, Failure, Machine, TargetInfo
from harness.run.cache import Cache
from harness.run.hardware.conditions import machine_reserved
from harness.run.hardware.machine import describe_machine
from harness.run.probe import probe
from harness.run.processes import signals
from harness.run.progress import Progress
from harness.run.stacks.environments import wheel_conflict


def take_inventory(
    progress: Progress,
) -> tuple[Machine, list[tuple[TargetInfo, Failure | None]], Doubt | None]:
    targets = [
        Target(runtime=name, device=device)
        for name, runtime in RUNTIMES.items()
        for device in runtime.devices
        if name != "onert" or device == "cpu" or find_spec("onert")  # an extra: one line will do
    ]
    with signals.handled(), machine_reserved(progress):
        probed = probe(targets, Cache(progress), progress, every_device=True)
    return describe_machine(), [(each.info, each.failure) for each in probed], wheel_conflict()
