"""This is the public Python API, which docs/python.md describes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from harness import digests
from harness.build.workers import targets_at_hand
from harness.commands.run import run_matrix
from harness.commands.tune.command import resume_tuning, tune_matrix
from harness.engine.session import FinishedRun
from harness.errors import BadInputError, called_from_python
from harness.executors.local import LocalExecutor
from harness.matrix.field_types import listed
from harness.matrix.models import as_keys
from harness.matrix.naming import is_matrix_file, one_model, usual_targets
from harness.matrix.reading import load_matrix
from harness.registry import DEFAULT_TARGETS
from harness.report import units
from harness.results import summary
from harness.results.cells import Cell, Recommendation, Results
from harness.results.choice import choose
from harness.results.journal import is_results_folder
from harness.results.records import Goal
from harness.sources.language_models import implied_keys
from harness.system.cache import Cache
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

_MODEL_KEYS = (
    "name", "args", "weights", "inputs", "data", "task", "generate", "reference", "dims",
    "tolerance",
)  # fmt: skip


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
    with called_from_python(), shown(progress) as display:
        read = load_matrix(source, settings=keys, only=patterns)
        cost = units.price(hourly_cost, "hourly_cost")
        executor = LocalExecutor(display, hourly_cost=cost)
        return _results(run_matrix(read, executor, _path(out), resume))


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
    time: float | str | None = None,
    rate: float | None = None,
    max_latency: str | None = None,
    max_p99: str | None = None,
    max_ttft: str | None = None,
    max_tpot: str | None = None,
    max_memory: str | None = None,
    max_error: float | str | None = None,
    served: bool = False,
    example_inputs: Any = None,
    resume: bool = False,
    progress: bool = False,
    **keys: Any,
) -> Results:
    """Search for the best way to run a model, or a matrix's models, and write `deploy/` in `out`.

    It takes whatever `measure_model` or `measure` does, or the folder of a tuning to go on with.
    `recommendations` is empty where nothing meets the budgets.
    """
    limits = units.budgets(
        "max_{}", latency=max_latency, p99=max_p99, ttft=max_ttft, tpot=max_tpot,
        memory=max_memory, error=max_error,
    )  # fmt: skip
    metric = units.objective(objective, "objective")
    goal = Goal(objective=metric.name, budgets=limits, rate=units.request_rate(rate, "rate"))
    seconds = None if time is None else units.seconds(str(time), "time")
    if isinstance(model, str | os.PathLike) and is_results_folder(Path(model)):
        if out or keys or served or goal != Goal(objective="latency"):
            raise BadInputError("a folder goes on as it was begun, so it takes only `time`")
        with called_from_python(), shown(progress) as display:
            return _results(resume_tuning(Path(model), seconds, LocalExecutor(display)))
    precisions = keys.pop("precision", None)
    source, model_keys = model, {}
    if isinstance(model, str | os.PathLike) and is_matrix_file(Path(model)):
        source = Path(model)
    if source is model and not (isinstance(model, Mapping) and "models" in model):
        source = {"models": [entry := _entry(model, example_inputs, keys)]}
        if not isinstance(model, Mapping):
            model_keys = implied_keys(entry, has_data="data" in entry)
    elif "data" in keys:
        model_keys = {"data": keys.pop("data")}
    with called_from_python(), shown(progress) as display:
        matrix = load_matrix(
            source, settings=keys, model=model_keys, precisions=precisions and listed(precisions),
            target={"served": True} if served else {}, usual=targets_at_hand(),
        )  # fmt: skip
        executor = LocalExecutor(display)
        return _results(tune_matrix(matrix, goal, seconds, executor, _path(out), resume))


def pick(
    results: Results | PathLike,
    objective: str = "latency",
    *,
    model: str | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    max_latency: str | None = None,
    max_p99: str | None = None,
    max_ttft: str | None = None,
    max_tpot: str | None = None,
    max_memory: str | None = None,
    max_error: float | str | None = None,
    max_drop: float | str | None = None,
) -> Recommendation | None:
    """Return what `harness pick` recommends for one model, or None if no cell fits the budgets."""
    results = results if isinstance(results, Results) else load(results)
    metric = units.objective(objective, "objective")
    drop = f"{100 * max_drop}%" if isinstance(max_drop, int | float) and max_drop < 1 else max_drop
    limits = {"latency": max_latency, "memory": max_memory, "error": max_error, "drop": drop}
    budgets = units.budgets("max_{}", p99=max_p99, ttft=max_ttft, tpot=max_tpot, **limits)
    every = choose(results, metric, budgets, batch_size, units.request_rate(rate, "rate"))
    choices = [choice for choice in every if model in (None, choice.model)]
    if len(choices) != 1:
        names = ", ".join(choice.model for choice in every)
        raise BadInputError(f"model: name one model, of one machine; the results have {names}")
    return choices[0].as_recommendation(metric)


def load(*folders: PathLike) -> Results:
    """Read results from the journals of one or more results folders."""
    return summary.load(*map(Path, folders))


def _entry(model: Any, example_inputs: Any, keys: dict[str, Any]) -> Any:
    """Build an entry for a matrix's `models`, and remove the model's keys from `keys`."""
    model_keys = {key: keys.pop(key) for key in _MODEL_KEYS if key in keys}
    if _holds_arrays(model_keys.get("data")):
        model_keys["data"] = _as_file(model_keys["data"])
    if isinstance(model, Mapping | str | os.PathLike):
        if example_inputs is not None:
            raise BadInputError("example_inputs: they go with a module; for a name, give `inputs`")
        named = None if isinstance(model, Mapping) else one_model(Path(model))
        entry = named["models"][0] if named else model if isinstance(model, Mapping) else str(model)
    else:  # only a caller that has a module pays for importing PyTorch
        entry_for = resolve_name("harness.sources.in_memory:entry_for")
        entry, batch_size = entry_for(model, example_inputs, values="data" not in model_keys)
        keys.setdefault("batch_sizes", [batch_size])
    with suppress(ValueError):  # validation says the same
        entry = {**as_keys(entry), **model_keys}
    return entry


def _holds_arrays(data: Any) -> bool:
    values = (
        data.values()
        if isinstance(data, Mapping)
        else data
        if isinstance(data, tuple | list)
        else [data]
    )
    return any(hasattr(value, "shape") for value in values)


def _as_file(data: Any) -> dict[str, Any]:
    """Save an array, a tuple of inputs and labels, or arrays by name, into the cache."""
    if not isinstance(data, Mapping):
        given = data if isinstance(data, tuple | list) else [data]
        if len(given) > 2:
            raise BadInputError(
                "data: expected (inputs, labels); give several inputs in a dict, by name"
            )
        inputs = given[0] if isinstance(given[0], Mapping) else {"x": given[0]}
        data = {**inputs, **dict(zip(["label"], given[1:], strict=False))}
    arrays: dict[str, Any] = {
        n: a.numpy(force=True) if hasattr(a, "detach") else np.asarray(a) for n, a in data.items()
    }
    content = [
        (name, a.dtype.str, a.shape, digests.of_bytes(a.tobytes())) for name, a in arrays.items()
    ]
    folder = Cache().entry("arrays", content, lambda out: np.savez(out / "arrays.npz", **arrays))
    return {"file": folder / "arrays.npz"}


def _path(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out)


def _results(done: FinishedRun) -> Results:
    if done.problem:
        raise OSError(done.problem)
    if done.interrupted:
        raise KeyboardInterrupt(f"the results so far are in {done.folder}")
    return done.results
