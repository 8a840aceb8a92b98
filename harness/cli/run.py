"""`harness run`"""

from typing import Annotated

import typer

from harness.cli.measuring import measure_and_exit
from harness.cli.selection import (
    AverageLast,
    BatchSizes,
    Data,
    Dims,
    Generate,
    MaxDrop,
    Mode,
    Only,
    Out,
    Resume,
    Runs,
    Shapes,
    Source,
    Targets,
    Trials,
    Verbose,
    select,
)


def run(
    source: Source,
    out: Out = None,
    trials: Trials = None,
    only: Only = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="fp32,int8", help="Measure every target in each of these."),
    ] = None,
    data: Data = None,
    generate: Generate = False,
    max_drop: MaxDrop = None,
    runs: Runs = None,
    average_last: AverageLast = None,
    mode: Mode = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and stop.")] = False,
    verbose: Verbose = False,
    resume: Resume = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 for unavailable and unsupported cells too.")
    ] = False,
    machine_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="This machine's label in reports.")
    ] = None,
    hourly_cost: Annotated[
        str | None, typer.Option(metavar="0.34", help="What this machine costs an hour.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on this Dask scheduler's fleet.")
    ] = None,
) -> None:
    """Measure every cell of a matrix, or one model, and recommend a target."""
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        precision=precision, trials=trials, runs=runs, average_last=average_last, mode=mode,
        data=data, generate=generate, max_drop=max_drop,
    )  # fmt: skip
    if dry_run:
        from harness.matrix.listing import list_cells

        print(list_cells(matrix))
        return

    from harness.report import units

    measure_and_exit(
        matrix, out, strict, verbose, resume=resume, machine_name=machine_name,
        hourly_cost=units.price(hourly_cost, "--hourly-cost"), scheduler=scheduler,
    )  # fmt: skip
