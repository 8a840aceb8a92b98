"""`harness report`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.measuring import print_summary
from harness.cli.selection import Verbose
from harness.errors import BadInputError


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

    from harness.orchestrator.recording.folder import check_usable
    from harness.report import machines
    from harness.report.blocks import print_blocks
    from harness.report.sources import Sources
    from harness.report.write import write_summary
    from harness.results import journal
    from harness.results.cells import Results
    from harness.results.profiles.summary import summarise_any

    folders = [each.parent if each.name == journal.NAME else each for each in folders]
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
