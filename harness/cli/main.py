"""Define the `harness` command. Modules import lazily, to keep start-up short."""

import errno
import io
import os
import sys
from typing import Annotated, Any, NoReturn, TextIO

import typer
from typer.core import TyperCommand, TyperGroup

from harness import __version__
from harness.cli import measure, stored, tools
from harness.errors import BadInputError, FailedCheckError


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type_of_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type_of_flags(super().get_params(ctx))


def _without_type_of_flags(parameters: list[Any]) -> list[Any]:
    """Keep the help from showing `<bool>` after a flag, which takes no value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(cls=_Group, no_args_is_help=True, pretty_exceptions_enable=False)

for command in (
    measure.run, measure.tune, tools.devices, tools.export, measure.profile, stored.report,
    stored.pick, measure.compare, tools.cache, tools.init,
):  # fmt: skip
    app.command(cls=_Command)(command)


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
    make_forgiving()
    try:
        app(prog_name="harness")
    except BadInputError as error:
        _fail(2, *error.problems)
    except (TimeoutError, FailedCheckError) as error:
        _fail(1, str(error))
    except MemoryError:
        _fail(1, "memory ran out; what was measured is in the journal, and --resume goes on")
    except SystemExit as ended:
        if cause := lost_output():
            _fail(ended.code or 1, f"cannot write to stdout: {cause}")
        raise
    sys.exit(0)


def _fail(code: int | str, *problems: str) -> NoReturn:
    for problem in problems:
        print("error:", "".join(c if c.isprintable() else " " for c in problem), file=sys.stderr)
    sys.exit(code)


class _Forgiving(io.FileIO):
    """Wraps a stream, and drops the output that cannot be written."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def make_forgiving() -> None:
    sys.stdout, sys.stderr = _wrapped(sys.stdout), _wrapped(sys.stderr)


def lost_output() -> str | None:
    """Say why stdout is incomplete, unless its reader just closed the pipe."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = raw.error if isinstance(raw, _Forgiving) else None
    left = (errno.EPIPE, errno.EIO, errno.EINVAL)  # a pipe, a terminal, and a pipe on Windows
    return error.strerror if error and error.errno not in left else None


def _wrapped(stream: TextIO | None) -> TextIO:
    if stream is None:  # closed before we started
        return _wrapped(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123
    if type(getattr(stream.buffer, "raw", stream.buffer)) is not io.FileIO:
        return stream  # a Windows console, which takes text
    return io.TextIOWrapper(
        io.BufferedWriter(_Forgiving(os.dup(stream.fileno()), "w")),
        # The C locale says ASCII, but what it means is that nobody chose.
        encoding="utf-8" if stream.encoding == "ascii" else stream.encoding,
        errors="backslashreplace",
        line_buffering=True,
    )
