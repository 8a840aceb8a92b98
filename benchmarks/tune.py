"""`tune` against an exhaustive matrix over the same space.

Usage: tune.py small | resnet50 | sentiment TABLE. The first needs Debian's dataset-fashion-mnist.
The first search and the matrix each start with an empty cache. The matrix gets a single trial, so
its time is the least that it could take; its best cells then meet the winners in further rounds.
Fallbacks come last, since each takes minutes to convert and is slower than what it replaces. They
are measured only until the matrix has taken three times as long as the search.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import lone_trial, prepared, ratio

import harness
from harness.build.exporter import Exporter
from harness.build.models import describe_model
from harness.commands.tune.space import families_of
from harness.engine.probe import Survey, probe
from harness.matrix.reading import load_matrix
from harness.results.choice import choose
from harness.results.metrics import METRICS
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.progress import Progress

_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SECONDS, _BEST_CELLS = 300, 3


def space_of(model: dict[str, Any], targets: list[str]) -> list[dict[str, dict[str, Any]]]:
    """List candidates as entries of `targets`: the usual ones, and then each fallback's."""
    matrix = load_matrix({"models": [model], "targets": targets})
    exporter = Exporter(Cache(), Progress(), 600)
    described = describe_model(matrix, matrix.models[0], exporter)
    survey = Survey(describe_machine(), probe(matrix.targets, exporter.cache, Progress()))
    parts: list[dict[str, dict[str, Any]]] = [{}]
    for family in families_of(matrix, described, survey, "latency"):
        targets_of = (candidate.target for candidate in family.candidates.values())
        entries = {target.label: target.model_dump(exclude_defaults=True) for target in targets_of}
        parts += [entries] if family.fallback_for else []
        parts[0] |= {} if family.fallback_for else entries
    return parts


def script_of(
    folder: Path, model: dict[str, Any], target: dict[str, Any], score: float | None
) -> None:
    work, command = prepared(model, [target]), [sys.executable, str(folder / "run.py")]
    weights, pairs = [group.info.weight for group in work.groups], []
    for _ in range(8):
        kept = np.reshape(lone_trial(work).samples_ns, (-1, len(weights)))[-10:] / 1e6
        printed = subprocess.check_output(command, text=True)
        pairs.append((float(printed.split()[0]), np.average(kept.mean(axis=0), weights=weights)))
    print(f"the script over a trial: {ratio(*zip(*pairs, strict=True))} (goal: within 5%)")
    if work.scoring and score is not None:
        infer, right = runpy.run_path(command[1])["load"]()(), []
        split = work.scoring.split
        for sample, label in zip(split.samples, split.labels(), strict=True):
            [(part, row)] = sample.rows
            output = infer({t.name: t.rows(row, 1) for t in split.parts[part].inputs})[0]
            right.append(output.argmax() == label)
        print(f"the script's score: {np.mean(right):.2%}, and the reported one: {score:.2%}")


def main(
    folder: Path, model: dict[str, Any], keys: dict[str, Any], targets: list[str], searches: int
) -> None:
    error = keys.pop("max_error", None)
    os.environ["HARNESS_CACHE"], winners, seconds = str(folder / "cache"), [], []
    for number in range(searches):
        start = time.perf_counter()
        tuned = harness.tune(model, folder / str(number), targets=targets, max_error=error, **keys)
        seconds.append(time.perf_counter() - start)
        [found], [search] = tuned.recommendations, tuned.searches
        winners.append(found.target)
        tried = f"{len(search.candidates)} of {search.space}, finished: {search.finished}"
        print(
            f"{found.target} after {seconds[-1]:.0f} s; tried {tried}; {search.spent}", flush=True
        )
    print(f"the longest, over --time: {max(seconds) / _SECONDS:.2f} (goal: 1.2)")
    parts, quality = space_of(model, targets), tuned.cell(target=found.target).quality
    space = {name: entry for part in parts for name, entry in part.items()}
    script_of(
        folder / f"{searches - 1}/deploy",
        model,
        space[found.target],
        quality.score if quality else None,
    )

    os.environ["HARNESS_CACHE"], start = str(folder / "another"), time.perf_counter()
    folders: list[Path] = []
    while parts and not (folders and time.perf_counter() - start > 3 * seconds[0]):
        folders.append(folder / f"all-{len(folders)}")
        harness.measure_model(
            model, folders[-1], targets=[*parts.pop(0).values()], trials=1, **keys
        )
    every, whole = harness.load(*folders), time.perf_counter() - start
    measured = f"{len(every.cells)} of {len(space)} cells in {whole:.0f} s"
    print(f"{measured}; a search took {seconds[0] / whole:.2f} of that (goal: 0.33)", flush=True)
    [choice] = choose(every, METRICS["latency"], {"error": error} if error else {})
    assert choice.winner
    best = [choice.winner.target, *(cell.target for cell, _ in choice.rivals)][:_BEST_CELLS]
    finalists = [space[name] for name in dict.fromkeys(best + winners)]
    final = harness.measure_model(model, folder / "final", targets=finalists, trials=8, **keys)
    for cell in final.cells:
        print(
            f"  {cell.target}: {cell.ratio:.3f} of the best; won {winners.count(cell.target)} times"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["small", "resnet50", "sentiment"])
    parser.add_argument("table", nargs="?", type=Path, help="a CSV with `text` and `label`")
    parser.add_argument("--targets", default="ort-cpu,openvino-cpu")
    parser.add_argument("--searches", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        entry: dict[str, Any] = {"timm": "resnet50.a1_in1k"}
        if given.model == "small":
            from scoring import small_network

            entry = small_network(Path(scratch))[0]
        elif given.model == "sentiment":
            entry = {"huggingface": _SENTIMENT, "data": given.table.absolute()}
        if "data" in entry:  # as `tune` would have them, so that the matrix has the same
            samples = 2000 if given.model == "small" else 1000
            entry["data"] = {"file": entry["data"], "samples": samples, "held_back": 400}
        budget: dict[str, dict[str, Any]] = {
            "small": {},
            "resnet50": {"max_error": 0.05},
            "sentiment": {"max_drop": "3%"},
        }
        main(Path(scratch), entry, budget[given.model], given.targets.split(","), given.searches)
