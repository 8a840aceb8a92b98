"""`harness compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    old: Annotated[Path, typer.Argument(help="The earlier results folder.")],
    new: Annotated[Path, typer.Argument(help="The later results folder.")],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="10%", help="Exit 1 for a clear regression above this, or a cell that broke."
        ),
    ] = None,
    drift: Annotated[
        str | None,
        typer.Option(metavar="35%", help="How far this machine's speed drifts between runs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List what changed between two runs, in time, memory and status."""
    from rich.console import Console

    from harness.report import units
    from harness.report.blocks import print_blocks
    from harness.report.compare import blocks
    from harness.results.changes import DRIFT, changes
    from harness.results.summary import load

    limit = None if fail_above is None else units.percentage(fail_above, "--fail-above")
    allowance = DRIFT if drift is None else units.percentage(drift, "--drift")
    found = changes(load(old), load(new), limit, allowance)
    if as_json:
        Console().print_json(found.model_dump_json(), ensure_ascii=True, highlight=False)
    else:
        print_blocks(blocks(found), Console())
    raise typer.Exit(1 if found.failed else 0)
