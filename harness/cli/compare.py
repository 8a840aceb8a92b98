"""`harness compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.selection import (
    AverageLast,
    BatchSizes,
    Data,
    Dims,
    Mode,
    Only,
    Out,
    Runs,
    Shapes,
    Targets,
    Trials,
    select,
)
from harness.errors import BadInputError


def compare(
    old: Annotated[Path, typer.Argument(help="The earlier results folder, or model file.")],
    new: Annotated[Path, typer.Argument(help="The later one.")],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="10%", help="Exit 1 for a clear regression above this, or a cell that broke."
        ),
    ] = None,
    max_drop: Annotated[
        str | None,
        typer.Option(
            metavar="1%", help="Exit 1 for a proven drop in quality above this; 1% by default."
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 for inconclusive and missing cells too.")
    ] = False,
    drift: Annotated[
        str | None,
        typer.Option(metavar="35%", help="How far this machine's speed drifts between runs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, as for a pull request.")
    ] = False,
    out: Out = None,
    trials: Trials = None,
    only: Only = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
    data: Data = None,
    runs: Runs = None,
    average_last: AverageLast = None,
    mode: Mode = None,
) -> None:
    """List what changed between two runs. Two model files are measured first, interleaved.

    --out and the flags after it are for model files.
    """
    from rich.console import Console

    from harness.cli.measuring import conclude
    from harness.matrix.naming import is_model_file, old_and_new
    from harness.report import units
    from harness.report.blocks import markdown, print_blocks
    from harness.report.compare import blocks
    from harness.results.cells import Results
    from harness.results.changes import DRIFT, changes, model_changes
    from harness.results.records import Gate
    from harness.results.summary import load
    from harness.system.progress import shown

    gate = Gate(
        fail_above=None if fail_above is None else units.percentage(fail_above, "--fail-above"),
        max_drop=units.budgets("--max-{}", drop=max_drop).get("drop"),
    )
    selection: dict[str, Any] = {
        "trials": trials, "only": only, "batch_sizes": batch_sizes, "targets": targets,
        "shapes": shapes, "dims": dims, "runs": runs, "average_last": average_last, "mode": mode,
        "data": data,
    }  # fmt: skip
    models = is_model_file(old), is_model_file(new)
    _refuse(
        {
            "give two results folders, or two model files": models[0] != models[1],
            "--strict needs a limit, such as --fail-above 5%": strict and not gate.has_limit,
            "--max-drop needs --data, on which quality is measured": all(models)
            and bool(max_drop)
            and not data,
            "give one of --json and --markdown": as_json and as_markdown,
            "--drift is for folders: two models are interleaved": all(models) and bool(drift),
            "--out and the flags that select cells are for two model files, which are measured": (
                not any(models) and any([out, *selection.values()])
            ),
        }
    )
    done = None
    if all(models):
        from harness.orchestrator.comparing import compare_models

        matrix = select(old_and_new(old, new), **selection, max_drop=max_drop)
        with shown() as progress:
            done = compare_models(matrix, gate, out, progress)
        assert isinstance(done.summary, Results)
        found = model_changes(done.summary)
    else:
        allowance = DRIFT if drift is None else units.percentage(drift, "--drift")
        found = changes(load(old), load(new), gate, allowance)

    if as_json:
        Console().print_json(found.model_dump_json(), ensure_ascii=True, highlight=False)
    elif as_markdown:
        print(markdown(blocks(found, interleaved=bool(done))), end="")
    else:
        print_blocks(blocks(found, interleaved=bool(done)), Console())
    code = found.exit_code(strict)
    if done:
        measured = any(cell.time for cell in found.cells)
        code = conclude(done, code if measured else 1, resumable=False)
    raise typer.Exit(code)


def _refuse(problems: dict[str, bool]) -> None:
    if found := [problem for problem, applies in problems.items() if applies]:
        raise BadInputError(*found)
