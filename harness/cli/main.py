"""The `harness` command. Each module imports what it needs when it runs, to keep start-up short."""

import sys
from typing import Annotated, NoReturn

import typer

from harness import __version__
from harness.cli import (
    cache,
    compare,
    devices,
    export,
    init,
    pick,
    profile,
    report,
    run,
    streams,
    tune,
)
from harness.errors import BadInputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    run.run,
    tune.tune,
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


def main() -> NoReturn:
    streams.make_forgiving()
    try:
        app(prog_name="harness")
    except BadInputError as error:
        _fail(2, *error.problems)
    except TimeoutError as error:
        _fail(1, str(error))
    except MemoryError:
        _fail(1, "memory ran out; what was measured is in the journal, and --resume goes on")
    except SystemExit as ended:
        if cause := streams.lost_output():
            _fail(ended.code or 1, f"cannot write to stdout: {cause}")
        raise
    sys.exit(0)


def _fail(code: int | str, *problems: str) -> NoReturn:
    for problem in problems:
        print("error:", "".join(c if c.isprintable() else " " for c in problem), file=sys.stderr)
    sys.exit(code)
