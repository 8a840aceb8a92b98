"""`harness tune`"""

from typing import Annotated

import typer

from harness.cli.measuring import conclude, print_summary
from harness.cli.selection import (
    BatchSizes,
    Data,
    Dims,
    Generate,
    MaxDrop,
    MaxError,
    MaxLatency,
    MaxMemory,
    MaxP99,
    Objective,
    Only,
    Out,
    Resume,
    Shapes,
    Source,
    Targets,
    Verbose,
    select,
)


def tune(
    source: Source,
    out: Out = None,
    data: Data = None,
    goal: Objective = "latency",
    max_drop: MaxDrop = None,
    max_error: MaxError = None,
    max_latency: MaxLatency = None,
    max_p99: MaxP99 = None,
    max_memory: MaxMemory = None,
    rate: Annotated[str | None, typer.Option(metavar="10", help="Requests a second.")] = None,
    generate: Generate = False,
    time: Annotated[str, typer.Option(metavar="5m", help="How long it may take.")] = "5m",
    targets: Targets = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp32,int8", help="Try only these precisions.")
    ] = None,
    batch_sizes: BatchSizes = None,
    only: Only = None,
    shapes: Shapes = None,
    dims: Dims = None,
    verbose: Verbose = False,
    resume: Resume = False,
) -> None:
    """Search for the fastest way to run a model that is still right, and write its deployment."""
    from harness.deploy.tuned import tune_and_deploy
    from harness.orchestrator.launch import targets_at_hand
    from harness.report import units
    from harness.results.records import Goal
    from harness.system.progress import shown

    seconds, objective = units.seconds(time, "--time"), units.objective(goal, "--for")
    budgets = units.budgets(
        "--max-{}", latency=max_latency, p99=max_p99, memory=max_memory, error=max_error
    )
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        precision=precision, data=data, generate=generate, max_drop=max_drop,
        usual=targets_at_hand(),
    )  # fmt: skip
    wanted = Goal(objective=objective.name, budgets=budgets, rate=units.rate(rate, "--rate"))
    with shown() as progress:
        done, results = tune_and_deploy(matrix, wanted, seconds, out, progress, resume)
    print_summary(results, verbose)
    raise typer.Exit(conclude(done, int(len(results.recommendations) < len(matrix.models))))
