"""Score a model's data in a worker that has sent its result."""

from collections import deque
from pathlib import Path

import numpy as np

from harness.orchestrator.texts import score_texts
from harness.orchestrator.work import Scoring, infer
from harness.protocol.failures import describe
from harness.protocol.generation import FORCED
from harness.protocol.tensors import Array, Inputs
from harness.results.records import Scores
from harness.system.processes.process import Process
from harness.system.stopped import StoppedError
from harness.tasks import Tensor
from harness.worker import tensors
from harness.worker.scoring import CHANGED, SCORE, WEIGHT, score


def run_scoring(process: Process, scoring: Scoring, host: str = "python") -> Array:
    """A row for each sample, as worker/scoring.py writes it."""
    process.worked, process.phase = 0, "score"
    if host == "python" and (scoring.function or not scoring.generates):
        (process.folder / "scoring.json").write_text(scoring.model_dump_json(), encoding="utf-8")
        process.send("score")
        while not process.wait_for("scored")["all"]:
            process.worked = 0  # the timeout is for a hang, however many samples there are
    else:
        _through_infer(process, scoring)
    return read_scores(process.folder / "scores.bin")


def read_scores(file: Path) -> Array:
    return np.fromfile(file).reshape(-1, 3)


def tally(table: Array, scoring: Scoring) -> Scores:
    """A cell's samples against the reference's."""
    assert scoring.scores
    before = read_scores(scoring.scores.file)[:, SCORE]
    weights = table[:, WEIGHT] / max(table[:, WEIGHT].mean(), 1e-9)  # by their tokens or pixels
    lost = (before - table[:, SCORE]) * weights
    return Scores(
        metric=scoring.metric,
        samples=len(table),
        distinct=scoring.distinct,
        reference=before @ weights,
        lost=lost[lost > 0].sum(),
        gained=abs(lost[lost < 0].sum()),
        changed=table[:, CHANGED] @ weights,
    )


def _through_infer(process: Process, scoring: Scoring) -> None:
    """A native host only runs batches, and a worker has no tokenizer, so scoring is done here."""
    dtypes = {FORCED: "int64"} | {each.name: each.dtype for each in scoring.parts[0].inputs}

    def run(inputs: Inputs) -> list[tuple[str, Array]]:
        written = [
            tensors.write(name, array, process.folder / f"sample-{at}.bin")
            | {"dtype": dtypes[name]}
            for at, (name, array) in enumerate(inputs.items())
        ]
        given = [Tensor.model_validate(each).within(process.folder) for each in written]
        return [(each.name, tensors.read(each.model_dump())) for each in infer(process, given)]

    try:
        if scoring.generates and not scoring.function:
            score_texts(scoring, run, process.folder)
        else:
            deque(score(scoring.model_dump(mode="json"), run, process.folder), maxlen=0)
    except (StoppedError, OSError):
        raise
    except Exception as error:  # the user's metric
        raise StoppedError(**describe(error), phase="score") from error
