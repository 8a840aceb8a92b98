"""Start a target's worker, and make requests of it."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from weakref import WeakKeyDictionary

from harness import registry
from harness.matrix.targets import Target
from harness.protocol.failures import UnavailableError
from harness.protocol.runtime import EngineRuntime, Runtime
from harness.system.cache import Cache
from harness.system.environments import has_environment, is_built, own_python, python_for
from harness.system.processes.process import Event, Launcher, Process
from harness.system.progress import Progress
from harness.tensors import Tensor


@dataclass(frozen=True)
class Launchers:
    probe: Launcher  # always the Python worker of the target's environment
    trial: Launcher


# Asked before every trial, so answers are kept for as long as the command's cache lives.
_known: WeakKeyDictionary[Cache, dict[str, Launchers]] = WeakKeyDictionary()


def launchers_for(target: Target, cache: Cache, progress: Progress) -> Launchers:
    """Return a target's launchers. Raise CellError if its environment or host is unavailable."""
    known = _known.setdefault(cache, {})
    stack = target.model_dump_json(
        include={"runtime", "device", "host", "packages", "index", "python", "release"}
    )
    if stack not in known:
        python = trial = _python(target, cache, progress)
        if target.host != "python":
            build = resolve_name(str(target.runtime_spec.host_launcher))
            trial = build(target, python, cache, progress)
        known[stack] = Launchers(python, trial)
    return known[stack]


def targets_at_hand() -> list[str]:
    """List the default targets, the engines, and every other device that needs no download."""
    cache = Cache()

    def is_at_hand(runtime: Runtime, device: str) -> bool:
        if isinstance(runtime, EngineRuntime) and runtime.packages_for(device) == runtime.packages:
            return True  # it is built only for a model that it can run
        formats = registry.formats().items()
        exports = (spec.export_packages for name, spec in formats if name in runtime.formats)
        environments = runtime.packages_for(device), runtime.converter_packages, *exports
        return all(is_built(packages, cache) for packages in environments)

    others = [
        f"{name}-{device}"
        for name, runtime in registry.runtimes().items()
        for device in runtime.devices
        if runtime.backend and not runtime.missing_packages(device) and is_at_hand(runtime, device)
    ]
    return list(dict.fromkeys([*registry.DEFAULT_TARGETS, *others]))


def needs_no_build(target: Target) -> bool:
    runtime = target.runtime_spec
    own_wheel = target.packages or runtime.packages or runtime.missing_packages(target.kind)
    return target.host == "python" and not own_wheel


def is_installed(target: Target, cache: Cache) -> bool:
    """Say whether the target's Python environment is here without a download."""
    runtime = target.runtime_spec
    if target.python or target.packages:
        return has_environment(target.packages or [], cache, target.python, target.index)
    if runtime.packages:
        return is_built(runtime.packages_for(target.kind), cache)
    return has_environment(runtime.missing_packages(target.kind), cache)


def _python(target: Target, cache: Cache, progress: Progress) -> Launcher:
    if target.python or target.packages:
        packages = target.packages or []
        return python_for(packages, cache, progress, python=target.python, index=target.index)
    runtime = target.runtime_spec
    if runtime.packages:
        return own_python(runtime.packages_for(target.kind), cache, progress)
    name = f"{target.runtime}-{target.kind}"
    why = f"{name} needs another {runtime.title} wheel than the installed one: "
    return python_for(runtime.missing_packages(target.kind), cache, progress, why=why)


def backend_fields(name: str) -> dict[str, Any]:
    """Return the fields of a job that tell a worker which backend to import."""
    runtime = registry.runtime(name)
    if isinstance(runtime, registry.BrokenRuntime):
        raise UnavailableError(runtime.problem, remedy="repair or reinstall the plug-in")
    mount = registry.mount(runtime.backend) if runtime.backend else {}
    return {"runtime": name, "package": runtime.package, "backend": runtime.backend, "mount": mount}


def start_worker(launcher: Launcher, job: dict[str, Any], timeout: float) -> Process:
    """Start a worker with the environment variables of the job's settings."""
    return Process(launcher.with_environment(job["settings"]["environment"]), job, timeout)


def start_script(python: Launcher, timeout: float, script: Path, *arguments: str) -> Process:
    """Start a deployment's script in a target's environment, which borrows what it lacks."""
    libraries = [folder for folder in sys.path if folder.endswith("-packages")]
    job = {"command": [str(script), *arguments], "libraries": libraries}
    return Process(replace(python, after=("harness.worker.script",)), job, timeout)


def tensors_in(folder: Path, described: list[dict[str, object]]) -> list[Tensor]:
    """Return the outputs that a worker wrote into its folder."""
    return [Tensor.model_validate(tensor).within(folder) for tensor in described]


def infer(process: Process, inputs: list[Tensor]) -> list[Tensor]:
    """Run once, untimed, in a worker that has finished. The next call overwrites the outputs."""
    return tensors_in(process.folder, _ask(process, "infer", "outputs", inputs)["outputs"])


def sketch(process: Process, inputs: list[Tensor]) -> list[list[float]]:
    """Run once likewise, and return only a few values of each output."""
    return list(_ask(process, "sketch", "sketch", inputs)["values"])


def _ask(process: Process, command: str, event: str, inputs: list[Tensor]) -> Event:
    described = [tensor.model_dump(mode="json") for tensor in inputs]
    (process.folder / "batch.json").write_text(json.dumps(described), encoding="ascii")
    return process.ask(command, event)
