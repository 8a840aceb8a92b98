"""The public Python API. docs/python.md describes it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from harness.build.launch import targets_at_hand
from harness.commands.tune.command import tune_and_deploy
from harness.engine.session import FinishedRun, run_matrix
from harness.errors import BadInputError
from harness.matrix.field_types import listed
from harness.matrix.models import as_keys
from harness.matrix.naming import is_matrix_file, one_model, usual_targets
from harness.matrix.reading import load_matrix
from harness.registry import DEFAULT_TARGETS
from harness.report import units
from harness.results import summary
from harness.results.cells import Cell, Recommendation, Results
from harness.results.choice import choose
from harness.results.records import Goal
from harness.system.progress import shown

__all__ = [
    "BadInputError",
    "Cell",
    "Recommendation",
    "Results",
    "load",
    "measure",
    "measure_model",
    "pick",
    "tune",
]

PathLike = str | os.PathLike[str]

_MODEL_KEYS = ("name", "args", "weights", "inputs", "data", "generate", "dims", "tolerance")
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)")


def measure(
    matrix: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    only: Sequence[str] = (),
    resume: bool = False,
    progress: bool = False,
    hourly_cost: float | None = None,
    **keys: Any,
) -> Results:
    """Run a matrix: a file, or a mapping of the same keys. `keys` replace its top-level ones.

    Raises BadInputError before anything is measured. A cell's failure is data, never an exception.
    """
    source = matrix if isinstance(matrix, Mapping) else Path(matrix)
    patterns = [only] if isinstance(only, str) else list(only)
    with _naming_arguments(), shown(progress) as display:
        read = load_matrix(source, settings=keys, only=patterns)
        cost = units.price(hourly_cost, "hourly_cost")
        return _results(run_matrix(read, _path(out), display, resume=resume, hourly_cost=cost))


def measure_model(
    model: Any,
    out: PathLike | None = None,
    *,
    example_inputs: Any = None,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Run one model: an entry of a matrix's `models`, or a PyTorch module with `example_inputs`.

    `keys` are the matrix's other keys, or the model's, such as `data`.
    """
    entry = _entry(model, example_inputs, keys)
    usual = usual_targets(entry)
    # A file that a default target can run keeps the others too, as `unsupported` cells.
    targets = {} if set(usual.get("targets", [])) & set(DEFAULT_TARGETS) else usual
    return measure({"models": [entry], **targets, **keys}, out, progress=progress)


def tune(
    model: Any,
    out: PathLike | None = None,
    *,
    objective: str = "latency",
    time: float | str = "5m",
    rate: float | None = None,
    max_latency: str | None = None,
    max_p99: str | None = None,
    max_memory: str | None = None,
    max_error: float | str | None = None,
    example_inputs: Any = None,
    resume: bool = False,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Search for the best way to run a model, or a matrix's models, and write `deploy/` in `out`.

    It takes whatever `measure_model` or `measure` does. `recommendations` is empty where nothing
    meets the budgets.
    """
    limits = units.budgets(
        "max_{}", latency=max_latency, p99=max_p99, memory=max_memory, error=max_error
    )
    metric = units.objective(objective, "objective")
    goal = Goal(objective=metric.name, budgets=limits, rate=units.rate(rate, "rate"))
    seconds, precisions = units.seconds(str(time), "time"), keys.pop("precision", None)
    source, own = model, {}
    if isinstance(model, str | os.PathLike) and is_matrix_file(Path(model)):
        source = Path(model)
    if source is model and not (isinstance(model, Mapping) and "models" in model):
        source = {"models": [_entry(model, example_inputs, keys)]}
    elif "data" in keys:
        own = {"data": keys.pop("data")}
    with _naming_arguments(), shown(progress) as display:
        matrix = load_matrix(
            source, settings=keys, model=own, precisions=precisions and listed(precisions),
            usual=targets_at_hand(),
        )  # fmt: skip
        return _results(tune_and_deploy(matrix, goal, seconds, _path(out), display, resume)[0])


def pick(
    results: Results | PathLike,
    objective: str = "latency",
    *,
    model: str | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    max_latency: str | None = None,
    max_p99: str | None = None,
    max_memory: str | None = None,
    max_error: float | str | None = None,
    max_drop: float | str | None = None,
) -> Recommendation | None:
    """What `harness pick` recommends for one model, or None where nothing meets the budgets."""
    results = results if isinstance(results, Results) else load(results)
    metric = units.objective(objective, "objective")
    drop = f"{100 * max_drop}%" if isinstance(max_drop, int | float) and max_drop < 1 else max_drop
    limits = {"latency": max_latency, "memory": max_memory, "error": max_error, "drop": drop}
    budgets = units.budgets("max_{}", p99=max_p99, **limits)
    every = choose(results, metric, budgets, batch_size, units.rate(rate, "rate"))
    choices = [choice for choice in every if model in (None, choice.model)]
    if len(choices) != 1:
        names = ", ".join(choice.model for choice in every)
        raise BadInputError(f"model: name one model, of one machine; the results have {names}")
    return choices[0].as_recommendation(metric)


def load(*folders: PathLike) -> Results:
    """Read results from the journals of one or more results folders."""
    return summary.load(*map(Path, folders))


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """Messages are written for the command line, whose flags are arguments here."""
    try:
        yield
    except BadInputError as error:
        plain = (re.sub(r", or pass --(dim|shape) [^;]*", "", each) for each in error.problems)
        named = (_FLAG.sub(lambda flag: flag[1].replace("-", "_"), each) for each in plain)
        raise BadInputError(*named) from None


def _entry(model: Any, example_inputs: Any, keys: dict[str, Any]) -> Any:
    """For a matrix's `models`. It takes the model's own keys out of `keys`."""
    own = {key: keys.pop(key) for key in _MODEL_KEYS if key in keys}
    if isinstance(model, Mapping | str | os.PathLike):
        if example_inputs is not None:
            raise BadInputError("example_inputs: they go with a module; for a name, give `inputs`")
        with _naming_arguments():
            named = None if isinstance(model, Mapping) else one_model(Path(model))
        entry = named["models"][0] if named else model if isinstance(model, Mapping) else str(model)
    else:  # only a caller that has a module pays for importing PyTorch
        entry_for = resolve_name("harness.sources.in_memory:entry_for")
        entry, batch_size = entry_for(model, example_inputs, values="data" not in own)
        keys.setdefault("batch_sizes", [batch_size])
    with suppress(ValueError):  # validation says the same
        entry = {**as_keys(entry), **own}
    return entry


def _path(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out)


def _results(done: FinishedRun) -> Results:
    if done.problem:
        raise OSError(done.problem)
    if done.interrupted:
        raise KeyboardInterrupt(f"the results so far are in {done.folder}")
    assert isinstance(done.summary, Results)
    return done.summary
