"""Hold what a runtime says that it used against what the cell asked for."""

import re

from harness.orchestrator.work import CellWork, ColumnWork
from harness.quality.records import BITS, TOLERANCES
from harness.results.records import Actual
from harness.system.stopped import StoppedError

_NO_KERNEL = re.compile(r"float16|Half|Could not find an implementation", re.IGNORECASE)
_SHAPE_TROUBLE = re.compile(r"reshape|broadcast|dimension|shape", re.IGNORECASE)


def accepted(cell: CellWork, reported: Actual) -> Actual:
    """A time from another device, or a lower precision, than was asked for is never a number."""
    target, ran = cell.target, reported.precision
    if reported.device and reported.device not in (target.device, f"{target.device}:0"):
        raise StoppedError("unavailable", f"it would run on {reported.device}, not {target.device}")
    asked = cell.precision
    if target.precision != "auto" and ran and ran != asked and BITS[ran] <= BITS[asked]:
        reason = f"it would compute in {ran}, not {asked}"
        raise StoppedError("unavailable", reason, remedy=f"ask for `precision: {ran}` or auto")
    label = asked if cell.own_precision else ran
    return reported.model_copy(update={"precision": label, "compute_precision": ran})


def tolerance_of(cell: CellWork, actual: Actual) -> tuple[float, bool]:
    """The largest error that is still right, and whether the cell computes in fp32."""
    precisions = [cell.precision] if cell.precision != "auto" else []
    if cell.target.precision == "auto":
        precisions.append(actual.compute_precision or "fp16")  # one that will not say may use fp16
    default = max(TOLERANCES.get(precision, TOLERANCES["fp32"]) for precision in precisions)
    return default if cell.tolerance is None else cell.tolerance, default == TOLERANCES["fp32"]


def in_context(error: StoppedError, cell: CellWork, work: ColumnWork) -> StoppedError:
    """Add what only the orchestrator knows about a worker's failure."""
    failure, changes = error.failure, {}
    converted = cell.precision in ("fp16", "bf16", "int8", "int4") and not cell.own_precision
    if failure.status == "unsupported" and converted and _NO_KERNEL.search(failure.reason):
        reason = f"no {cell.precision} on this device: {failure.reason}"
        changes = {"status": "unavailable", "reason": reason}
    elif (
        failure.status == "failed" and not failure.remedy and _SHAPE_TROUBLE.search(failure.reason)
    ):
        changes = {
            "remedy": "check `shape` and `dims`"
            if work.batch_size == 1 or cell.artifact.recipe
            else "the graph probably holds a fixed batch size or shape although its input is free; "
            "export it again from an example batch of 2 or more"
        }
    elif failure.status == "out_of_memory" and not failure.remedy:
        changes = {"remedy": "use a smaller batch, or `exclude` this cell"}
    error.failure = failure.model_copy(update=changes)
    return error
