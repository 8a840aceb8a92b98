"""Score predictions as a cell's are, without a model."""

import tempfile
from pathlib import Path

from harness.quality.scoring import Scoring
from harness.tensors import Answers, Split, StoredSample, as_bytes, write_value


def scores_of_predictions(folder, task, ours, theirs, labels=None, classes=(), frequencies=None):
    """Each sample has one row, and `ours` and `theirs` hold what was decoded from it."""
    folder, count = Path(tempfile.mkdtemp(dir=folder)), len(ours)

    def stored(name, values):
        with (folder / name).open("wb") as file:
            starts = [write_value(file, value) for value in values]
        return Answers(values=as_bytes(folder / name), starts=[starts])

    truth, frequencies = stored("labels", labels or [None] * count), frequencies or [1] * count
    samples = [
        StoredSample(place=f"row {row}", rows=[(0, row)], label=start, frequency=frequencies[row])
        for row, start in enumerate(truth.starts[0])
    ]
    split = Split(
        samples=samples,
        values=truth.values,
        labelled=bool(labels),
        rows=sum(frequencies),
        distinct=count,
    )
    scoring = Scoring(split=split, batch_size=1, task=task, class_names=list(classes))
    return scoring.scores(stored("ours", ours), stored("theirs", theirs))
