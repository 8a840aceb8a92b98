"""`harness devices`: probe every device of every runtime."""

from importlib.util import find_spec

from harness.matrix.targets import RUNTIMES, Target
from harness.orchestrator.probe import probe
from harness.results.records import CellWarning, Failure, Machine, TargetInfo
from harness.system.cache import Cache
from harness.system.environments import wheel_conflict
from harness.system.hardware.conditions import machine_reserved
from harness.system.hardware.machine import describe_machine
from harness.system.processes import signals
from harness.system.progress import Progress


def take_inventory(
    progress: Progress,
) -> tuple[Machine, list[tuple[TargetInfo, Failure | None]], CellWarning | None]:
    targets = [
        Target(runtime=name, device=device)
        for name, runtime in RUNTIMES.items()
        for device in runtime.devices
        if name != "onert" or device == "cpu" or find_spec("onert")  # an extra: one line will do
    ]
    with signals.handled(), machine_reserved(progress):
        probed = probe(targets, Cache(progress), progress, every_device=True)
    return describe_machine(), [(each.info, each.failure) for each in probed], wheel_conflict()
