"""Resolve a cell's settings, once, or say why it cannot run as asked."""

from harness import registry
from harness.matrix.settings import Settings
from harness.orchestrator.preparing.describe import Described
from harness.orchestrator.probe import Probed
from harness.orchestrator.work import ResolvedTarget
from harness.protocol.failures import describe
from harness.protocol.runtime import CellSpec
from harness.system.stopped import StoppedError


def resolve(probed: Probed, model: Described, settings: Settings) -> ResolvedTarget:
    """Raises StoppedError where the runtime cannot do what the target asks."""
    target, own = probed.target, model.description.precision
    runtime, precision = target.runtime_spec, precision_label(probed, model)
    if target.precision not in ("fp32", "auto", own) and own != "fp32":
        reason = f"the model is {own} already, so it is not converted to {target.precision}"
        raise StoppedError("unsupported", reason, remedy="start from the fp32 model")
    if precision not in (*runtime.precisions, "auto", own):
        raise StoppedError("unsupported", f"{runtime.title} cannot be set to {precision}")
    if model.spec.generate and not target.generate:
        reason = "a generation is measured one request at a time"
        raise StoppedError("unsupported", reason, remedy="leave out `rate` and `concurrency`")
    if target.generate and not (runtime.generates and target.host == "python"):
        who = f"the {target.host} host" if runtime.generates else runtime.title
        raise StoppedError("unsupported", f"{who} is not set up to generate")
    cell = CellSpec(
        device=target.kind,
        index=target.device_index,
        host=target.host,
        precision="auto" if target.precision == "auto" else precision,
        threads=target.threads or probed.thread_limit,
        options=target.options,
        clients=target.scenario.clients,
        inference_only=settings.mode == "inference_only",
        model_precision=own,
        shapes_vary=len(model.shapes.groups) > 1,
        stateful_module=bool(model.description.recipe and model.description.recipe.state),
        generates=target.generate,
        version=probed.info.version,
        architecture=probed.architecture,
        processor=probed.processor,
        cores=probed.cores,
        device_precisions=probed.device_precisions,
    )
    try:
        resolved = registry.resolve(target.runtime, cell)
    except Exception as error:  # a plug-in's mistake costs only its own cells
        raise StoppedError(**describe(error), phase="resolve") from error
    return ResolvedTarget(target=target, settings=resolved, precision=precision)


def precision_label(probed: Probed, model: Described) -> str:
    """The target's precision, or the model's own where that is lower."""
    own = model.description.precision
    return own if own != "fp32" else probed.target.precision or "fp32"
