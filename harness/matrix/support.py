"""Find the cells that cannot run, as far as the matrix tells before anything is loaded."""

from dataclasses import replace

from harness import registry
from harness.matrix.matrix import Matrix
from harness.matrix.models import ModelSpec
from harness.matrix.settings import Settings
from harness.matrix.targets import Target
from harness.protocol.failures import UnsupportedError
from harness.protocol.format import MODULE
from harness.protocol.runtime import CellSpec, Runtime
from harness.protocol.workload import Plan, Workload


def why_not_loadable(model: ModelSpec, runtime: Runtime, plan: Plan | None = None) -> str | None:
    if not model.format_for(runtime):
        return f"{runtime.title} does not load {registry.formats()[model.format].title} files"
    return model.workload.why_not_run(runtime, plan)


def check_target(target: Target, workload: Workload, stored_precision: str) -> None:
    runtime = target.runtime_spec
    if target.served and not runtime.deploy_template:
        raise UnsupportedError(f"{runtime.title} has no deployment, and so no server")
    if (target.max_batch or 1) > 1 and workload.uses_decoder:
        raise UnsupportedError("`max_batch` is for a forward pass", "give this model `workers`")
    if (target.precision or "fp32") not in (*runtime.precisions, "auto", "fp32", stored_precision):
        raise UnsupportedError(f"{runtime.title} cannot be set to {target.precision}")
    workload.check_target(runtime, target.host)
    if (target.max_ttft or target.max_tpot) and not workload.uses_decoder:
        raise UnsupportedError("`max_ttft` and `max_tpot` are for a model that generates")


def why_unsupported(model: ModelSpec, target: Target, settings: Settings) -> str | None:
    """Say why a cell cannot run, as far as that is known before any model or device is read."""
    if reason := why_not_loadable(model, target.runtime_spec):
        return reason
    precision = target.precision or "fp32"
    cell, reason = cell_spec(target, precision, model.workload, settings), None
    # A file may be stored in the precision that is asked for, and then needs no conversion.
    for stored in ["fp32"] if model.format == MODULE else [precision, "fp32"]:
        try:
            check_target(target, model.workload, stored)
            registry.resolve(target.runtime, replace(cell, model_precision=stored))
        except UnsupportedError as error:
            reason = error.reason
            continue
        except Exception:  # any other failure may depend on the machine
            pass
        return None
    return reason


def cell_spec(target: Target, precision: str, workload: Workload, settings: Settings) -> CellSpec:
    """Describe a cell as far as the matrix does."""
    clients = target.load.clients
    if target.served:  # a forward pass has a process for each worker
        clients = (target.server_workers or 1) if workload.uses_decoder else 1
    return CellSpec(
        device=target.kind,
        index=target.device_index,
        host=target.host,
        precision="auto" if target.precision == "auto" else precision,
        threads=target.threads,
        options=target.options,
        clients=clients,
        inference_only=settings.mode == "inference_only" and not target.served,
        generates=workload.uses_decoder,
    )


def list_cells(matrix: Matrix) -> str:
    """List the cells for --dry-run, with why any would not be measured."""
    rows, unsupported = [("model", "batch", "target", "")], {}
    for model, size, target in matrix.cells():
        kind = model.format, model.source, model.workload, target.label
        if kind not in unsupported:
            reason = why_unsupported(model, target, matrix.settings)
            unsupported[kind] = f"unsupported: {reason}" if reason else ""
        note = matrix.why_skipped(model.label, size, target) or unsupported[kind]
        rows.append((model.label, str(size or "mixed"), target.label, note))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{model:{widths[0]}}  {size:>{widths[1]}}  {target:{widths[2]}}  {note}".rstrip()
        for model, size, target, note in rows
    ]
    settings, wanted = matrix.settings, sum(not note for *_, note in rows[1:])
    summary = (
        f"{wanted} of {len(rows) - 1} cells to measure, where this machine can; trials: "
        f"{settings.trials}; the last {settings.average_last} of {settings.runs} runs"
    )
    return "\n".join([*lines, "", summary])
