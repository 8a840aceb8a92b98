"""The `harness` command. Each module imports what it needs when it runs, to keep start-up short."""

import io
import sys
from typing import Annotated

import typer

from harness import __version__
from harness.cli import cache, compare, devices, export, init, pick, profile, report, run
from harness.errors import BadInputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    run.run,
    devices.devices,
    export.export,
    profile.profile,
    report.report,
    pick.pick,
    compare.compare,
    cache.cache,
    init.init,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"harness {__version__}")
        raise typer.Exit


@app.callback()
def harness(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Which way of running my model should I deploy on this hardware?"""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # The C locale says ASCII, but what it means is that nobody chose.
            encoding = "utf-8" if stream.encoding == "ascii" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app(prog_name="harness")
    except BadInputError as error:
        for problem in error.problems:
            print(
                "error:", "".join(c if c.isprintable() else " " for c in problem), file=sys.stderr
            )
        sys.exit(2)
