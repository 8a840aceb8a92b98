"""Store a cell's resolved settings without the user's paths, since results are shared."""

from collections.abc import Mapping
from typing import Any

from harness import registry
from harness.protocol.job import RuntimeSettings
from harness.protocol.runtime import CellSpec, Option
from harness.results.records import Actual, TargetInfo, WorkloadRecord


def without_paths(settings: RuntimeSettings, options: Mapping[str, Option]) -> RuntimeSettings:
    """Replace each option that may be a path with a placeholder, such as `<CACHE_DIR>`."""
    return dict(_replaced(settings, _placeholders(options)))


def with_paths(settings: RuntimeSettings, options: Mapping[str, Option]) -> RuntimeSettings:
    """Replace the placeholders with the paths in the target's options."""
    paths = {placeholder: path for path, placeholder in _placeholders(options).items()}
    return dict(_replaced(settings, paths))


def rebuilt(
    spec: TargetInfo, actual: Actual, workload: WorkloadRecord | None, mode: str
) -> RuntimeSettings:
    """Reconstruct the settings of a cell from the first release, which stored none."""
    kind, _, index = spec.device.partition(":")
    cell = CellSpec(
        device=kind,
        index=int(index) if index else None,
        host=spec.host,
        precision=spec.precision,
        threads=spec.threads or actual.threads,
        options=spec.options,
        clients=spec.load.clients,
        inference_only=mode == "inference_only",
        model_precision=workload.precision if workload else "fp32",
        version=spec.version,
        device_precisions=["fp32", actual.compute_precision or spec.precision],
    )
    return without_paths(registry.resolve(spec.runtime, cell), spec.options)


def _placeholders(options: Mapping[str, Option]) -> dict[str, str]:
    return {
        value: f"<{key}>"
        for key, value in options.items()
        if isinstance(value, str) and ("/" in value or "\\" in value)
    }


def _replaced(value: Any, texts: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    return texts.get(value, value) if isinstance(value, str) else value
