"""The process in which a user's own metric runs, so that each run imports its code afresh."""

import json
import pickle
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.protocol.channel import Channel
from harness.protocol.failures import CellError

SAMPLES = "samples.pickle"  # pairs of a sample's outputs and its label


def main(folder: Path) -> None:
    channel, job = Channel(), json.loads((folder / "job.json").read_bytes())
    with channel.reporting_errors():
        channel.announce("score")
        metric = load(Path(job["file"]), job["name"])
        for _ in channel.commands():
            samples = pickle.loads((folder / SAMPLES).read_bytes())
            scores = [float(metric(outputs, label)) for outputs, label in samples]
            for score in (score for score in scores if not 0 <= score <= 1):
                raise CellError(f"the metric gave {score:g}, and must give a score from 0 to 1")
            channel.send("scores", scores=scores)


def load(file: Path, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(file.parent))
    sys.dont_write_bytecode = True  # Python would trust it after an edit within the same second
    function: Callable[..., Any] | None = runpy.run_path(str(file)).get(name)
    if function is None:
        raise CellError(f"{file.name} has no {name}")
    return function
