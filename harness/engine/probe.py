"""Find out what this machine can run, and turn each target into the devices that it stands for."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from harness.build.workers import backend_fields, launchers_for
from harness.datamodel import DataModel
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.results.records import Failure, Machine, TargetInfo
from harness.system.cache import Cache
from harness.system.hardware.machine import (
    performance_cores,
    processor_name,
    thread_limit,
    usable_cores,
)
from harness.system.processes.process import Event, Launcher, Process
from harness.system.progress import Progress

# Importing a runtime from a cold disk must not count against a short `timeout` meant for trials.
_PROBE_TIMEOUT = 300


class Probed(DataModel):
    """Describes a target on one device of this machine."""

    asked: str  # the label in the matrix
    target: Target  # with its name, index and precision filled in
    info: TargetInfo
    known_options: list[str] | None = None
    device_precisions: list[str] | None = None
    architecture: str | None = None
    processor: str | None = None
    cores: int = 1
    performance_cores: int | None = None
    thread_limit: int | None = None  # of the machine, where affinity or a quota sets one
    failure: Failure | None = None
    log: str = ""


@dataclass(frozen=True)
class Survey:
    """Describes a machine, and what probing found for each target on it."""

    machine: Machine
    probed: list[Probed]


def unprobed(target: Target) -> Probed:
    """Return a placeholder for a target that no cell needs, or whose process did not start."""
    return _probed(target, target.label, {}, {})


def probe(
    targets: list[Target], cache: Cache, progress: Progress, *, every_device: bool = False
) -> list[Probed]:
    """Probe targets. One with no GPU index gives a GPU of each kind, or all with `every_device`."""
    with probing(targets, cache, progress, every_device) as answers:
        return answers()


@contextmanager
def probing(
    targets: list[Target], cache: Cache, progress: Progress, every_device: bool = False
) -> Iterator[Callable[[], list[Probed]]]:
    """Start the probes, all together since each spends its time importing, and ask them later."""
    by_target: dict[str, list[Probed]] = {}
    by_process: dict[tuple[Launcher, str], list[Target]] = defaultdict(list)
    for target in targets:
        if target.url:  # it is first contacted by a trial
            by_target[target.label] = [unprobed(target)]
            continue
        try:
            launcher = launchers_for(target, cache, progress).probe
            by_process[launcher, target.runtime].append(target)
        except CellError as error:
            stopped = {"failure": Failure.of(error), "log": error.log}
            by_target[target.label] = [unprobed(target).replace(**stopped)]

    def answers() -> list[Probed]:
        progress.stage("probing devices")
        for ((launcher, _), group), prober in zip(by_process.items(), probers, strict=True):
            origin = {"package_sources": launcher.package_sources}
            answer = prober.answers()
            for member in group:
                by_target[member.label] = _expand(
                    member, answer[member.kind] | origin, every_device
                )
        named = {target.label for target in targets}
        return [
            probed
            for target in targets
            for probed in by_target[target.label]
            if probed.target.label == target.label or probed.target.label not in named
        ]

    with ExitStack() as processes:
        probers = [_Prober(*key, group, processes) for key, group in by_process.items()]
        yield answers


class _Prober:
    """Probes all kinds of device in one process, and starts a new one after a crash."""

    def __init__(
        self, launcher: Launcher, runtime: str, targets: list[Target], processes: ExitStack
    ) -> None:
        self._launcher, self._runtime, self._processes = launcher, runtime, processes
        self._left = list(dict.fromkeys(target.kind for target in targets))
        self._process: Process | None = None
        with suppress(CellError):  # `answers` tries again, and reports it
            self._process = self._start()

    def _start(self) -> Process:
        job = {"task": "probe", **backend_fields(self._runtime), "devices": self._left}
        return self._processes.enter_context(Process(self._launcher, job, _PROBE_TIMEOUT))

    def answers(self) -> dict[str, Event]:
        answers: dict[str, Event] = {}
        while self._left:
            try:
                self._process = self._process or self._start()
                answer, count = self._process.wait_for("device") | _cpu_facts(), 1
            except CellError as error:
                self._process = None
                answer = {
                    "found": [],
                    "problem": Failure.of(error).model_dump() | {"log": error.log},
                }
                count = 1 if error.phase == "probe" else len(self._left)
            answers |= dict.fromkeys(self._left[:count], answer)
            self._left = self._left[count:]
        return answers


def _cpu_facts() -> Event:
    cores = {"cores": usable_cores(), "performance_cores": performance_cores()}
    return cores | {"thread_limit": thread_limit()}


def _expand(target: Target, answer: Event, every_device: bool) -> list[Probed]:
    devices: list[dict[str, Any]] = answer["found"]
    if not devices:
        return [_probed(target, target.label, answer, answer)]
    if target.device_index is not None:
        chosen = [device for device in devices if device["index"] == target.device_index]
        if not chosen:
            title, seen = target.runtime_spec.title, [str(device["index"]) for device in devices]
            reason = f"{title} finds no {target.device}, only index {', '.join(seen)}"
            missing = {"problem": {"reason": reason, "remedy": "see `harness devices`"}}
            return [_probed(target, target.label, answer, missing)]
    elif every_device:
        chosen = devices
    else:
        by_kind: dict[str | None, dict[str, Any]] = {}
        for device in sorted(devices, key=lambda device: "problem" in device):
            by_kind.setdefault(device["name"], device)
        chosen = sorted(by_kind.values(), key=devices.index)
    return [
        _probed(
            target,
            target.indexed_label(device["index"]) if chosen[1:] else target.label,
            answer,
            device,
        )
        for device in chosen
    ]


def _probed(target: Target, name: str, answer: Event, device: dict[str, Any]) -> Probed:
    index = device.get("index")
    placed = target.replace(
        name=name,
        device=target.device if index is None else f"{target.kind}:{index}",
        precision=(
            target.precision
            or ("fp32" if "fp32" in (device.get("precisions") or ["fp32"]) else "auto")
        ),
    )
    info = TargetInfo(
        **placed.model_dump(include=set(TargetInfo.model_fields), exclude_none=True),
        runtime_title=target.runtime_spec.title,
        device_name=device.get("name"),
        version=answer.get("version"),
        package_sources=answer.get("package_sources", {}),
        installed_bytes=answer.get("installed_bytes"),
    )
    problem, failure = device.get("problem"), None
    if problem:
        # A device that cannot run one small kernel is not there, as far as any model goes.
        failure = Failure(
            status=problem["status"] if problem.get("external") else "unavailable",
            phase="probe",
            reason=problem["reason"],
            external=problem.get("external", False),
            remedy=problem.get("remedy"),
        )
    return Probed(
        asked=target.label,
        target=placed,
        info=info,
        known_options=device.get("options"),
        device_precisions=device.get("precisions"),
        architecture=answer.get("architecture"),
        processor=processor_name(device.get("name")),
        cores=answer.get("cores", 1),
        performance_cores=answer.get("performance_cores"),
        thread_limit=answer.get("thread_limit"),
        failure=failure,
        log=(problem or {}).get("log", ""),
    )
