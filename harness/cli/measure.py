"""Define the commands that measure: `run`, `tune`, `profile` and `compare`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from harness.cli.options import (
    AverageLast,
    BatchSizes,
    Data,
    Dims,
    Generate,
    LabelColumn,
    MaxDrop,
    MaxError,
    MaxLatency,
    MaxMemory,
    MaxP99,
    MaxTpot,
    MaxTtft,
    Mode,
    Objective,
    Only,
    Out,
    Reference,
    Resume,
    Runs,
    Scheduler,
    Served,
    Shapes,
    Source,
    Targets,
    Task,
    TextColumns,
    Trials,
    Verbose,
    Weights,
    select,
)
from harness.errors import BadInputError

_SHARED_WITH_TUNE = (
    "only", "batch_sizes", "targets", "shapes", "dims", "data", "task", "text", "label", "weights",
    "reference", "generate", "served", "max_drop", "scheduler",
)  # fmt: skip


def run(
    context: typer.Context,
    source: Source,
    out: Out = None,
    trials: Trials = None,
    only: Only = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="fp32,int8", help="Measure every target in each of these."),
    ] = None,
    data: Data = None,
    task: Task = None,
    text: TextColumns = None,
    label: LabelColumn = None,
    weights: Weights = None,
    reference: Reference = None,
    generate: Generate = False,
    served: Served = False,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="10,max", help="Requests a second, which arrive at random."),
    ] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="1,4", help="Requests in flight at once.")
    ] = None,
    max_p99: Annotated[
        str | None, typer.Option("--max-p99", metavar="50ms", help="The limit for --rate max.")
    ] = None,
    max_ttft: MaxTtft = None,
    max_tpot: MaxTpot = None,
    max_drop: MaxDrop = None,
    runs: Runs = None,
    average_last: AverageLast = None,
    mode: Mode = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and stop.")] = False,
    verbose: Verbose = False,
    resume: Resume = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 for unavailable and unsupported cells too.")
    ] = False,
    machine_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="This machine's label in reports.")
    ] = None,
    hourly_cost: Annotated[
        str | None, typer.Option(metavar="0.34", help="What this machine costs an hour.")
    ] = None,
    scheduler: Scheduler = None,
) -> None:
    """Measure every cell of a matrix, or one model, and recommend a target."""
    given = {"max_p99": max_p99, "max_ttft": max_ttft, "max_tpot": max_tpot}
    limits = {key: [limit] for key, limit in given.items() if limit}
    if rate and (not limits if "max" in ",".join(rate).lower() else max_p99):
        raise BadInputError("--rate max and --max-p99 go together, or --max-ttft or --max-tpot")
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        precision=precision, trials=trials, runs=runs, average_last=average_last, mode=mode,
        data=data, task=task, text=text, label=label, weights=weights,
        reference=reference, generate=generate, max_drop=max_drop,
        target={"rate": rate, "concurrency": concurrency, "served": ["true"] * served, **limits},
    )  # fmt: skip
    if dry_run:
        from harness.matrix.support import list_cells

        print(list_cells(matrix))
        return

    from harness.commands.run import run_matrix
    from harness.report import units

    cost = units.price(hourly_cost, "--hourly-cost")
    with _executor(scheduler, machine_name, cost) as executor:
        done = run_matrix(matrix, executor, out, resume)
    print_summary(done.summary, verbose, _tune_command(context))
    raise typer.Exit(conclude(done, done.summary.exit_code(strict)))


def tune(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MATRIX|MODEL|FOLDER",
            help="What `run` takes, or the results folder of a tuning to go on with.",
        ),
    ],
    out: Out = None,
    data: Data = None,
    task: Task = None,
    text: TextColumns = None,
    label: LabelColumn = None,
    weights: Weights = None,
    reference: Reference = None,
    goal: Objective = "latency",
    max_drop: MaxDrop = None,
    max_error: MaxError = None,
    max_latency: MaxLatency = None,
    max_p99: MaxP99 = None,
    max_ttft: MaxTtft = None,
    max_tpot: MaxTpot = None,
    max_memory: MaxMemory = None,
    rate: Annotated[str | None, typer.Option(metavar="10", help="Requests a second.")] = None,
    generate: Annotated[
        bool | None,
        typer.Option(
            "--generate/--no-generate",
            help="Time whole generations, as for a language model or Whisper that is named.",
        ),
    ] = None,
    served: Served = False,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="5m",
            help="How long it may take: 5m, or 15m for a generation, a rate or a server.",
        ),
    ] = None,
    targets: Targets = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp32,int8", help="Try only these precisions.")
    ] = None,
    batch_sizes: BatchSizes = None,
    only: Only = None,
    shapes: Shapes = None,
    dims: Dims = None,
    verbose: Verbose = False,
    resume: Resume = False,
    scheduler: Scheduler = None,
) -> None:
    """Search for the fastest way to run a model that is still right, and write its deployment."""
    from harness.build.workers import targets_at_hand
    from harness.commands.tune.command import resume_tuning, tune_matrix
    from harness.matrix.naming import one_model
    from harness.report import units
    from harness.results.journal import is_results_folder
    from harness.results.records import Goal
    from harness.sources.language_models import implied_keys

    seconds = None if time is None else units.seconds(time, "--time")
    if is_results_folder(source):
        _refuse_flags_but(context, "source", "time", "verbose", "resume", "scheduler")
        with _executor(scheduler) as executor:
            done = resume_tuning(source, seconds, executor)
        _conclude_tuning(done, verbose, scheduler)
    objective = units.objective(goal, "--for")
    budgets = units.budgets(
        "--max-{}", latency=max_latency, p99=max_p99, ttft=max_ttft, tpot=max_tpot,
        memory=max_memory, error=max_error,
    )  # fmt: skip
    model: dict[str, Any] = {"generate": False} if generate is False else {}
    if generate is not False and not (shapes or dims or task) and (named := one_model(source)):
        model = implied_keys(named["models"][0], has_data=bool(data))
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        precision=precision, data=data, task=task, text=text, label=label, weights=weights,
        generate=bool(generate and not model), model=model, max_drop=max_drop,
        reference=reference, target={"served": ["true"] * served}, usual=targets_at_hand(),
    )  # fmt: skip
    wanted = Goal(
        objective=objective.name, budgets=budgets, rate=units.request_rate(rate, "--rate")
    )
    with _executor(scheduler) as executor:
        done = tune_matrix(matrix, wanted, seconds, executor, out, resume)
    _conclude_tuning(done, verbose, scheduler)


def _refuse_flags_but(context: typer.Context, *allowed: str) -> None:
    for flag in context.command.params:
        if flag.name not in allowed and context.params[str(flag.name)] not in (flag.default, ()):
            raise BadInputError(f"a folder goes on as it was begun, so it takes no {flag.opts[0]}")


def _conclude_tuning(done: "FinishedRun", verbose: bool, scheduler: str | None) -> NoReturn:
    fleet = ["--scheduler", scheduler] if scheduler else []
    print_summary(done.summary, verbose, ["harness", "tune", str(done.folder), *fleet])
    tuned = {recommendation.model for recommendation in done.results.recommendations}
    raise typer.Exit(conclude(done, int(len(tuned) < len(done.models))))


def profile(
    source: Source,
    out: Out = None,
    only: Only = None,
    batch_sizes: BatchSizes = None,
    targets: Targets = None,
    shapes: Shapes = None,
    dims: Dims = None,
    runs: Annotated[str | None, typer.Option(metavar="M", help="Runs, with the warm-up.")] = None,
    average_last: AverageLast = None,
    mode: Mode = None,
    resume: Resume = False,
) -> None:
    """Show where each target spends its time, operator by operator and side by side."""
    matrix = select(
        source, only=only, batch_sizes=batch_sizes, targets=targets, shapes=shapes, dims=dims,
        runs=runs, average_last=average_last, mode=mode,
    )  # fmt: skip
    from harness.commands.profile import profile_matrix

    with _executor() as executor:
        done = profile_matrix(matrix, executor, out, resume)
    print_summary(done.summary, verbose=False)
    raise typer.Exit(conclude(done, done.summary.exit_code(strict=False)))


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
    task: Task = None,
    text: TextColumns = None,
    label: LabelColumn = None,
    weights: Weights = None,
    runs: Runs = None,
    average_last: AverageLast = None,
    mode: Mode = None,
    scheduler: Scheduler = None,
) -> None:
    """List what changed between two runs. Two model files are measured first, interleaved.

    --out and the flags after it are for model files.
    """
    from rich.console import Console

    from harness.matrix.naming import is_model_file, old_and_new
    from harness.report import units
    from harness.report.blocks import markdown, print_blocks
    from harness.report.compare import blocks
    from harness.results.changes import DRIFT, changes, model_changes
    from harness.results.records import Gate
    from harness.results.summary import load

    gate = Gate(
        fail_above=None if fail_above is None else units.percentage(fail_above, "--fail-above"),
        max_drop=units.budgets("--max-{}", drop=max_drop).get("drop"),
    )
    selection: dict[str, Any] = {
        "trials": trials, "only": only, "batch_sizes": batch_sizes, "targets": targets,
        "shapes": shapes, "dims": dims, "runs": runs, "average_last": average_last, "mode": mode,
        "data": data, "task": task, "text": text, "label": label, "weights": weights,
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
                not any(models) and any([out, scheduler, *selection.values()])
            ),
        }
    )
    done = None
    if all(models):
        from harness.commands.compare import compare_models

        matrix = select(old_and_new(old, new), **selection, max_drop=max_drop)
        with _executor(scheduler) as executor:
            done = compare_models(matrix, gate, executor, out)
        comparison = model_changes(done.results)
    else:
        allowance = DRIFT if drift is None else units.percentage(drift, "--drift")
        comparison = changes(load(old), load(new), gate, allowance)

    if as_json:
        Console().print_json(comparison.model_dump_json(), ensure_ascii=True, highlight=False)
    elif as_markdown:
        print(markdown(blocks(comparison, interleaved=bool(done))), end="")
    else:
        print_blocks(blocks(comparison, interleaved=bool(done)), Console())
    code = comparison.exit_code(strict)
    if done:
        measured = any(cell.time for cell in comparison.cells)
        code = conclude(done, code if measured else 1, resumable=False)
    raise typer.Exit(code)


def _refuse(problems: dict[str, bool]) -> None:
    if applicable := [problem for problem, applies in problems.items() if applies]:
        raise BadInputError(*applicable)


if TYPE_CHECKING:
    from harness.engine.session import Executor, FinishedRun
    from harness.results.cells import Results
    from harness.results.profiles.records import Profile


@contextmanager
def _executor(
    scheduler: str | None = None, name: str | None = None, hourly_cost: float | None = None
) -> Iterator["Executor"]:
    """Give the executor, whose progress is shown meanwhile."""
    from harness.executors.local import executor_for
    from harness.system.progress import shown

    with shown() as progress:
        yield executor_for(progress, scheduler, name, hourly_cost)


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
    """Print the grid and the recommendation, or a profile's targets side by side."""
    from rich.console import Console

    from harness.report import grid, screen
    from harness.report.blocks import print_blocks
    from harness.report.profile import profile_blocks
    from harness.results.profiles.records import Profile

    if isinstance(summary, Profile):
        print_blocks(profile_blocks(summary), Console())
    else:
        print_blocks((grid if verbose else screen).blocks(summary, command), Console())


def _tune_command(context: typer.Context) -> list[str]:
    """Return the command that tunes what `run` was given, with the flags that the two share."""
    given = dict(context.params)
    if given["precision"] or given["rate"] or given["concurrency"] or given["served"]:
        given["only"] = None  # it may name the targets that these flags made
    words = ["harness", "tune", str(given["source"])]
    for flag in context.command.params:
        if flag.name in _SHARED_WITH_TUNE and (value := given[flag.name]):
            for item in value if isinstance(value, list | tuple) else [value]:
                words += [flag.opts[0]] if item is True else [flag.opts[0], str(item)]
    return words
