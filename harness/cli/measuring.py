"""What the commands that measure share: progress, the summary on stdout, and the exit code."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from harness.matrix.matrix import Matrix
    from harness.results.cells import Results
    from harness.results.profiles.records import Profile


def measure_and_exit(matrix: "Matrix", out: Path | None, strict: bool = False, **how: Any) -> None:
    """`how` goes to `run_matrix`."""
    from harness.orchestrator.run import run_matrix
    from harness.system.progress import on_stderr

    progress = on_stderr()
    try:
        done = run_matrix(matrix, out, progress, **how)
    finally:
        progress.clear()
    print_summary(done.summary)
    if done.problem:
        print(f"error: {done.problem}", file=sys.stderr)
    elif done.interrupted:
        progress.notice(f"interrupted; to finish, add: --out {done.folder} --resume")
    else:
        progress.notice(f"results are in {done.folder}")
    raise typer.Exit(
        130 if done.interrupted else 1 if done.problem else done.summary.exit_code(strict)
    )


def print_summary(summary: "Results | Profile") -> None:
    """The grid, or a profile's targets side by side."""
    from rich.console import Console

    from harness.report.blocks import print_blocks
    from harness.report.grid import print_grid
    from harness.report.profile import profile_blocks
    from harness.results.profiles.records import Profile

    if isinstance(summary, Profile):
        print_blocks(profile_blocks(summary), Console())
    else:
        print_grid(summary, Console())
