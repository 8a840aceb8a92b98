"""Implement `harness devices`, which probes every device of every runtime."""

from importlib.util import find_spec

from harness.engine.probe import probe, unprobed
from harness.matrix.targets import Target
from harness.registry import runtimes
from harness.results.records import Failure, Machine, TargetInfo
from harness.system.cache import Cache
from harness.system.environments import is_built
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.processes import signals
from harness.system.progress import Progress

_UNBUILT = Failure(
    status="unavailable",
    reason="its environment is not built yet",
    remedy="name it as a target, and the first run downloads it",
)


def take_inventory(
    progress: Progress,
) -> tuple[Machine, list[tuple[TargetInfo, Failure | None]], list[str]]:
    """Return the machine, each target with its failure if any, and the installation's problems."""
    targets = [
        Target(runtime=name, device=device)
        for name, runtime in runtimes().items()
        if not runtime.is_remote
        # For a runtime that is not installed, one line will do.
        for device in runtime.devices[: None if find_spec(runtime.package) else 1]
    ]
    cache = Cache(progress)
    unbuilt = [t for t in targets if not is_built(t.runtime_spec.packages_for(t.kind), cache)]
    with signals.handled(), machine_reserved(progress):
        probed = probe([t for t in targets if t not in unbuilt], cache, progress, every_device=True)
    probed += [unprobed(target).replace(failure=_UNBUILT) for target in unbuilt]
    problems = list(filter(None, (runtime.check_installation() for runtime in runtimes().values())))
    return describe_machine(), [(row.info, row.failure) for row in probed], problems
