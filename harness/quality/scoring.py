"""Score a cell's answers against the reference's, a chunk at a time: answers can be huge."""

from collections.abc import Iterator

import numpy as np

from harness.datamodel import DataModel
from harness.protocol.failures import CellError
from harness.protocol.tensors import Array
from harness.quality.records import Classes, ClassRecall, SampleScores, Scores
from harness.quality.scorers import AnyScorer, ClassScorer, FunctionScorer, Scored
from harness.tensors import Split, Tensor

_CHUNK = 2**22  # elements
_MOST_UNKNOWN_CLASSES = 4096  # that are told apart where an output is the class already
_FEWEST_IN_CLASS = 2.5


class Scoring(DataModel):
    """All that it takes to score a cell on a model's data."""

    split: Split
    batch_size: int
    scorer: AnyScorer
    class_names: list[str] = []
    expected: list[Tensor] = []  # the reference's answers, by part

    def scores(self, answers: list[Tensor], expected: list[Tensor] | None = None) -> Scores:
        """Score answers against the reference's, or against other `expected` ones."""
        scorer, parts = self.scorer, self.split.parts
        frequencies = np.concatenate([part.frequencies for part in parts])
        by_label, by_answer, chunks, done = _ClassTally(self), _ClassTally(self), [], 0
        for ours, theirs, labels in self._chunks(answers, expected or self.expected):
            chunks.append(scorer.score(ours, theirs, labels))
            if isinstance(scorer, ClassScorer):
                truth = theirs if labels is None else labels.reshape(ours.shape)
                counted = scorer.counted(truth, labelled=labels is not None)
                rows = counted, frequencies[done : done + len(ours)]
                by_answer.add(theirs, ours, theirs, *rows)
                if labels is not None:
                    by_label.add(truth, ours, theirs, *rows)
            done += len(ours)
        scored = Scored(*(np.concatenate(column) * 1.0 for column in zip(*chunks, strict=True)))
        single = all(tensor.row_size == 1 for tensor in answers)
        places = [place for part in parts for place in part.places]
        return sum_scores(
            scored,
            frequencies,
            self.split.identity,
            metric=scorer.metric,
            samples=self.split.rows,
            distinct=self.split.distinct,
            binary=single and bool(np.isin(scored[:2], (0, 1)).all() and scored.length.all()),
            custom=isinstance(scorer, FunctionScorer),
            worst_sample=places[int(np.argmax(scored.reference - scored.score))],
            chance=by_label.chance(by_answer),
            by_label=by_label.classes(),
            by_answer=by_answer.classes(),
        )

    def _chunks(
        self, answers: list[Tensor], expected: list[Tensor]
    ) -> Iterator[tuple[Array, Array, Array | None]]:
        # The reference may have answered more samples, in further parts too.
        for part, ours, theirs in zip(self.split.parts, answers, expected, strict=False):
            if ours.row_size != theirs.row_size:
                raise CellError(
                    "on the data, its outputs have other shapes than the reference's", phase="score"
                )
            step = max(1, _CHUNK // max(ours.row_size, _class_count(self)))
            for start in range(0, part.count, step):
                count = min(step, part.count - start)
                labels = part.labels.rows(start, count) if part.labels else None
                yield ours.rows(start, count), theirs.rows(start, count), labels


def sum_scores(
    scored: Scored, frequencies: Array, identity: str, samples: int, **fields: object
) -> Scores:
    """Add up the samples' scores, each weighted by its length and by how often it occurs."""
    weights = scored.length * frequencies
    weights = weights * samples / max(weights.sum(), 1e-9)
    drops = (scored.reference - scored.score) * weights
    score, reference, changed = (column.round(7).tolist() for column in scored[:3])
    by_sample = SampleScores(
        identity=identity,
        score=score,
        reference=reference,
        changed=changed,
        length=scored.length.tolist() if np.ptp(scored.length) else [],
        frequency=frequencies.tolist() if np.ptp(frequencies) else [],
    )
    return Scores(
        samples=samples,
        reference=scored.reference @ weights,
        lost=drops[drops > 0].sum(),
        gained=abs(drops[drops < 0].sum()),
        changed=scored.changed @ weights,
        by_sample=by_sample,
        **fields,
    )


def between(old: Scores, new: Scores) -> Scores | None:
    """Score one stored cell against another. None unless both scored the same samples."""
    before, after = old.by_sample, new.by_sample
    if (old.metric, old.samples) != (new.metric, new.samples):
        return None
    if not (before and after):
        return _unpaired(old, new)
    if before.identity != after.identity:
        return None
    score, reference, ones = np.array(after.score), np.array(before.score), [1.0] * len(after.score)
    earlier = {found.name: found.recall for found in old.by_label.recalls}
    recalls = [
        found.replace(reference_recall=earlier[found.name])
        for found in new.by_label.recalls
        if found.name in earlier
    ]
    return sum_scores(
        Scored(score, reference, 1.0 * (score != reference), np.array(after.length or ones)),
        np.array(after.frequency or ones),
        after.identity,
        **new.model_dump(include={"metric", "samples", "distinct", "custom"}),
        binary=old.binary and new.binary,
        chance=old.chance,
        by_label=Classes(count=new.by_label.count, recalls=recalls),
    )


def _unpaired(old: Scores, new: Scores) -> Scores:
    """Release 0.2 stored only sums. Taking the answers for independent widens the interval."""
    count = new.samples
    before, after = ((own.reference - own.lost + own.gained) / count for own in (old, new))
    lost, gained = count * before * (1 - after), count * after * (1 - before)
    if (old.reference, old.changed, new.changed) == (new.reference, 0, 0):
        lost = gained = 0
    sums = {"reference": count * before, "lost": lost, "gained": gained, "changed": lost + gained}
    return old.replace(**sums | {"by_sample": None, "by_label": Classes()})


def _class_count(scoring: Scoring) -> int:
    scorer = scoring.scorer
    return (scorer.classes or _MOST_UNKNOWN_CLASSES) if isinstance(scorer, ClassScorer) else 1


class _ClassTally:
    """How much of each class a cell and the reference find."""

    def __init__(self, scoring: Scoring) -> None:
        self._count, self._names = _class_count(scoring), scoring.class_names
        self._sizes, self._found, self._expected = np.zeros((3, self._count))
        self._plain_sizes, self._squares = np.zeros((2, self._count))  # each sample taken once

    def add(
        self, truth: Array, answers: Array, expected: Array, counted: Array, frequencies: Array
    ) -> None:
        counted = counted & (truth >= 0) & (truth.astype(np.int64) < self._count)
        slots = truth + self._count * np.arange(len(truth))[:, None]

        def by_sample(chosen: Array) -> Array:
            totals = np.bincount(slots[chosen], minlength=len(truth) * self._count)
            return totals.reshape(len(truth), self._count)

        sizes = by_sample(counted)
        self._sizes += frequencies @ sizes
        self._found += frequencies @ by_sample(counted & (answers == truth))
        self._expected += frequencies @ by_sample(counted & (expected == truth))
        self._plain_sizes += sizes.sum(axis=0)
        self._squares += (sizes**2).sum(axis=0)

    def chance(self, answers: "_ClassTally") -> float | None:
        """Return the accuracy that these answers would have on these labels, shuffled."""
        if not self._sizes.any():
            return None
        if np.count_nonzero(self._sizes) == 1:  # no shuffle would change anything
            return 1 / self._count
        return float(self._sizes @ answers._sizes / self._sizes.sum() ** 2)

    def classes(self) -> Classes:
        samples = self._plain_sizes**2 / np.maximum(1, self._squares)  # Kish's effective number
        recalls = [
            ClassRecall(
                name=self._names[number] if number < len(self._names) else str(number),
                samples=round(samples[number], 1),
                recall=round(self._found[number] / self._sizes[number], 4),
                reference_recall=round(self._expected[number] / self._sizes[number], 4),
            )
            for number in np.flatnonzero(samples >= _FEWEST_IN_CLASS)
        ]
        return Classes(count=int(np.count_nonzero(self._sizes)), recalls=recalls)
