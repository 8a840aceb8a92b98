"""What the commands that measure share: progress, the summary on stdout, and the exit code."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from harness.matrix.matrix import Matrix
    from harness.orchestrator.run import FinishedRun
    from harness.results.cells import Results
    from harness.results.profiles.records import Profile


def measure_and_exit(
    matrix: "Matrix", out: Path | None, strict: bool = False, verbose: bool = False, **how: Any
) -> None:
    """`how` goes to `run_matrix`."""
    from harness.orchestrator.run import run_matrix
    from harness.system.progress import shown

    with shown() as progress:
        done = run_matrix(matrix, out, progress, **how)
    print_summary(done.summary, verbose, _command_as_typed())
    raise typer.Exit(conclude(done, done.summary.exit_code(strict)))


def conclude(done: "FinishedRun", code: int, resumable: bool = True) -> int:
    """Say where the results are, and return the exit code, which is `code` if all went well."""
    from harness.report.wording import plain

    last = f"results are in {done.folder}"
    if done.problem:
        last = f"error: {done.problem}"
    elif done.interrupted:
        finish = f"to finish, add: --out {done.folder} --resume"
        last = f"interrupted; {finish if resumable else last}"
    print(plain(last), file=sys.stderr)
    return 130 if done.interrupted else 1 if done.problem else code


def print_summary(
    summary: "Results | Profile", verbose: bool, command: list[str] | None = None
) -> None:
    """The grid and the recommendation, or a profile's targets side by side."""
    from rich.console import Console

    from harness.report import grid, screen
    from harness.report.blocks import print_blocks
    from harness.report.profile import profile_blocks
    from harness.results.profiles.records import Profile

    if isinstance(summary, Profile):
        print_blocks(profile_blocks(summary), Console())
    else:
        print_blocks((grid if verbose else screen).blocks(summary, command), Console())


def _command_as_typed() -> list[str]:
    """Less what must change for another run."""
    words, kept = iter(sys.argv[1:]), ["harness"]
    for word in words:
        if word in ("--out", "--precision"):
            next(words, None)
        elif not word.startswith(("--out=", "--precision=", "--resume")):
            kept.append(word)
    return kept
