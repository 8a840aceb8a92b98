"""`harness pick`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.selection import MaxDrop, MaxError, MaxLatency, MaxMemory, MaxP99, Objective


def pick(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Results folders.")],
    goal: Objective = "latency",
    max_latency: MaxLatency = None,
    max_p99: MaxP99 = None,
    max_memory: MaxMemory = None,
    max_error: MaxError = None,
    max_drop: MaxDrop = None,
    batch_size: Annotated[int | None, typer.Option(help="Consider this batch size only.")] = None,
    rate: Annotated[str | None, typer.Option(metavar="10", help="Consider this rate only.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Write the winner's model, requirements and a script here.")
    ] = None,
) -> None:
    """Recommend a stack for each model, from stored results."""
    import json

    from rich.console import Console

    from harness.report import units
    from harness.report.blocks import print_blocks
    from harness.report.pick import blocks, document
    from harness.results.choice import choose
    from harness.results.summary import load

    objective = units.objective(goal, "--for")
    budgets = units.budgets(
        "--max-{}",
        latency=max_latency,
        p99=max_p99,
        memory=max_memory,
        error=max_error,
        drop=max_drop,
    )
    results = load(*folders)
    choices = choose(results, objective, budgets, batch_size, units.rate(rate, "--rate"))
    winners = [choice.winner for choice in choices if choice.winner]
    if out and winners:
        from harness.deploy.winners import deploy_winners
        from harness.system.progress import shown

        with shown() as progress:
            deploy_winners(folders, results, winners, out, len(choices) > 1, progress)
    if as_json:
        print(json.dumps(document(results, choices, objective), indent=2))
    else:
        print_blocks(blocks(results, choices, objective), Console())
    raise typer.Exit(0 if len(winners) == len(choices) else 1)
