"""`harness profile`"""

import sys
from typing import Annotated

import typer

from harness.cli.selection import (
    AverageLast,
    BatchSizes,
    Dims,
    Mode,
    Only,
    Out,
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
) -> None:
    """Show where each target spends its time, operator by operator and side by side."""
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        runs=runs, average_last=average_last, mode=mode,
    )  # fmt: skip

    from rich.console import Console

    from harness.orchestrator.profiling import profile_matrix
    from harness.report.blocks import print_blocks
    from harness.report.profile import profile_blocks
    from harness.system.progress import on_stderr

    progress = on_stderr()
    try:
        done = profile_matrix(matrix, out, progress)
    finally:
        progress.clear()
    print_blocks(profile_blocks(done.profile), Console())
    if done.problem:
        print(f"error: {done.problem}", file=sys.stderr)
    else:
        progress.notice(f"{'interrupted; ' * done.interrupted}the full lists are in {done.folder}")
    raise typer.Exit(130 if done.interrupted else 1 if done.problem else done.profile.exit_code())
