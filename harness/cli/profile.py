"""`harness profile`"""

from typing import Annotated

import typer

from harness.cli.measuring import measure_and_exit
from harness.cli.selection import (
    AverageLast,
    BatchSizes,
    Dims,
    Mode,
    Only,
    Out,
    Resume,
    Shapes,
    Source,
    Targets,
    select,
)


def profile(
    source: Source,
    out: Out = None,
    only: Only = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
    runs: Annotated[str | None, typer.Option(metavar="M", help="Runs, with the warm-up.")] = None,
    average_last: AverageLast = None,
    mode: Mode = None,
    resume: Resume = False,
) -> None:
    """Show where each target spends its time, operator by operator and side by side."""
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        runs=runs, average_last=average_last, mode=mode,
    )  # fmt: skip

    measure_and_exit(matrix, out, profiled=True, resume=resume)
