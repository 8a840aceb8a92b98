"""Find the runtimes, formats, loads and workloads. A worker does not use this module."""

import json
import tomllib
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import Any

from harness.protocol.failures import describe
from harness.protocol.format import Format
from harness.protocol.job import RuntimeSettings
from harness.protocol.load import Load
from harness.protocol.runtime import CellSpec, Option, Runtime
from harness.protocol.workload import Workload

GROUP = "harness.runtimes"
DEFAULT_TARGETS = (
    "torch-cpu", "torch-cuda", "torch-mps", "ort-cpu", "ort-cuda", "ort-directml",
    "openvino-cpu", "openvino-gpu",
)  # fmt: skip
BASELINE_RUNTIME = "torch"  # what a gain is measured against
EXPORT_RUNTIMES = ("ort", "openvino")  # whose files `harness export` writes unless told
_PACKAGE = Path(__file__).parent


class BrokenRuntime(Runtime):
    """Stands in for a plug-in that cannot be loaded. It accepts any target, and runs none."""

    backend = ""
    sets_threads = True

    def __init__(self, name: str, problem: str) -> None:
        self.title = self.package = name
        self.formats = tuple(formats())
        self.problem = problem

    def has_device(self, kind: str) -> bool:
        return True

    def check_option(self, device: str, key: str, value: Option) -> tuple[str, Option]:
        return key, value


@cache
def runtimes() -> dict[str, Runtime]:
    """Return every registered runtime by name, those of the default targets first."""
    # A plug-in cannot take the name of a built-in runtime, whose figures it would pass for.
    points = sorted(entry_points(group=GROUP), key=lambda point: point.module.startswith(GROUP))
    named = {point.name.lower(): point.value for point in points} | _of_this_checkout()
    usual = [target.partition("-")[0] for target in DEFAULT_TARGETS]
    names = [name for name in dict.fromkeys([*usual, *sorted(named)]) if name in named]
    return {name: _loaded(name, named[name]) for name in names}


def _of_this_checkout() -> dict[str, str]:
    """Read the checkout's entry points, since the installed ones may be stale or missing."""
    file = _PACKAGE.with_name("pyproject.toml")
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.exists() else {}
    return project["entry-points"][GROUP] if project.get("name") == "inference-harness" else {}


def _loaded(name: str, place: str) -> Runtime:
    try:
        instance = resolve_name(place)()
        if not isinstance(instance, Runtime):
            raise TypeError("it is not a subclass of harness.plugin.Runtime")
        if missing := [
            key for key in ("title", "package", "backend", "formats") if not hasattr(instance, key)
        ]:
            raise TypeError(f"it sets no {' and no '.join(missing)}")
    except (Exception, SystemExit) as error:
        reason = describe(error)["reason"]
        return BrokenRuntime(name, f"the plug-in {place} cannot be loaded: {reason}")
    return instance


def runtime(name: str) -> Runtime:
    """Look up a runtime by name. Stored results may name one that this machine lacks."""
    return runtimes().get(name) or BrokenRuntime(name, f"the plug-in {name} is not installed")


def resolve(name: str, cell: CellSpec) -> RuntimeSettings:
    """Resolve a cell's settings, with all of its runtime's variables under `environment`."""
    spec = runtime(name)
    settings: RuntimeSettings = json.loads(json.dumps(spec.resolve(cell)))
    return settings | {"environment": {**spec.environment, **settings.get("environment", {})}}


@cache
def mount(place: str) -> dict[str, str]:
    """Map the top-level package of "module:attribute" to its folder, for a worker to import."""
    name = place.partition(":")[0].partition(".")[0]
    spec = find_spec(name)
    if spec is None:
        return {}  # the worker says what it cannot import
    inside = next(iter(spec.submodule_search_locations or []), spec.origin)
    return {name: str(Path(str(inside)).parent)}


@cache
def formats() -> dict[str, Format]:
    """Return every model format, keyed by its folder's name."""
    return _specs("formats", "FORMAT")


@cache
def loads() -> list[type[Load]]:
    """Return every load class, those with the most keys first."""
    return sorted(
        _specs("loads", "LOAD").values(),
        key=lambda kind: -len(fields(kind)),
    )


def load_of(target: Any) -> Load:
    """Return the load that the keys of a Target or a TargetInfo ask for."""
    load = next(load for kind in loads() if (load := kind.of(target)))
    return replace(load, served=True) if target.served else load


@cache
def workloads() -> dict[str, Workload]:
    """Return every workload, keyed by its folder's name."""
    return _specs("workloads", "WORKLOAD")


@cache
def usual_workload() -> Workload:
    """Return the forward pass, without importing the others."""
    workload: Workload = import_module("harness.workloads.forward.spec").WORKLOAD
    return workload


def workload_of(holder: object) -> Workload:
    """Return the workload that a ModelSpec or a TargetInfo asks for."""
    asked = (kind for kind in workloads().values() if kind.key and getattr(holder, kind.key))
    return next(asked, usual_workload())


def request_keys(info: object) -> dict[str, Any]:
    """Return the keys of every load and workload, with their values in a TargetInfo."""
    names = [key.name for kind in loads() for key in fields(kind)]
    names += [kind.key for kind in workloads().values() if kind.key]
    return {name: getattr(info, name) for name in names}


def _specs(package: str, attribute: str) -> dict[str, Any]:
    folders = (module.name for module in iter_modules([str(_PACKAGE / package)]) if module.ispkg)
    return {
        name: getattr(import_module(f"harness.{package}.{name}.spec"), attribute)
        for name in folders
    }
