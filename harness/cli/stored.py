"""Define the commands that read stored results: `pick` and `report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.measure import print_summary
from harness.cli.options import (
    MaxDrop,
    MaxError,
    MaxLatency,
    MaxMemory,
    MaxP99,
    MaxTpot,
    MaxTtft,
    Objective,
    Verbose,
)
from harness.errors import BadInputError


def pick(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Results folders.")],
    goal: Objective = "latency",
    max_latency: MaxLatency = None,
    max_p99: MaxP99 = None,
    max_ttft: MaxTtft = None,
    max_tpot: MaxTpot = None,
    max_memory: MaxMemory = None,
    max_error: MaxError = None,
    max_drop: MaxDrop = None,
    batch_size: Annotated[int | None, typer.Option(help="Consider this batch size only.")] = None,
    rate: Annotated[str | None, typer.Option(metavar="10", help="Consider this rate only.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the winner's deployment here.")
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
        ttft=max_ttft,
        tpot=max_tpot,
        memory=max_memory,
        error=max_error,
        drop=max_drop,
    )
    results = load(*folders)
    choices = choose(results, objective, budgets, batch_size, units.request_rate(rate, "--rate"))
    winners = [choice.winner for choice in choices if choice.winner]
    if out and winners:
        from harness.commands.deploy import deploy_winners
        from harness.system.progress import shown

        with shown() as progress:
            deploy_winners(folders, results, winners, out, len(choices) > 1, progress)
    if as_json:
        print(json.dumps(document(results, choices, objective), indent=2))
    else:
        print_blocks(blocks(results, choices, objective), Console())
    raise typer.Exit(0 if len(winners) == len(choices) else 1)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders that `run`, `report` or `profile` wrote."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new or empty folder; else one DIR is rewritten."),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Write the report and the grid again from journals, with several machines side by side."""
    from rich.console import Console

    from harness.engine.recorder import check_usable
    from harness.report import machines
    from harness.report.blocks import print_blocks
    from harness.report.folder import Sources, write_summary
    from harness.results import journal
    from harness.results.cells import Results
    from harness.results.profiles.summary import summarise_any

    folders = [folder.parent if folder.name == journal.NAME else folder for folder in folders]
    if out is None and len(folders) > 1:
        raise BadInputError("several folders need --out, a new folder for their joint report")
    folder = out or folders[0]
    in_place = len(folders) == 1 and folder.resolve() == folders[0].resolve()
    if not in_place:
        check_usable(folder)
    sources = Sources.in_place(folder) if in_place else Sources.merged(folders)
    results = summarise_any(sources.records)
    try:
        if not in_place:
            sources.write(folder)
        write_summary(results, folder, sources.profiles)
    except OSError as error:
        raise BadInputError(f"{folder}: cannot write results there: {error.strerror}") from None
    if isinstance(results, Results) and len(results.machines) > 1:
        print_blocks(machines.blocks(results), Console())
    else:
        print_summary(results, verbose)
    name = "report.html" if isinstance(results, Results) else "profile.md"
    print(f"the report is {folder / name}", file=sys.stderr)
