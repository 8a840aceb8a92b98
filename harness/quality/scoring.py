"""Score a cell's answers against the labels and the reference's, one sample at a time."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.datamodel import DataModel
from harness.protocol.failures import CellError
from harness.protocol.tensors import Array
from harness.quality.records import Classes, ClassRecall, SampleScores, Scores
from harness.tasks.catalog import TaskSpec
from harness.tasks.task import Measures, Task, mean
from harness.tensors import Answers, RowNumber, Split, Tensor, reading_values

_FEWEST_IN_CLASS = 2.5


class Scored(NamedTuple):
    """Each has an entry for each sample."""

    score: Array
    reference: Array
    changed: Array
    length: Array


class UserMetric(DataModel):
    """The user's own function, which runs in user_metric.py."""

    file: Path
    name: str
    reads: list[Path] = []  # the other files of the user's that it needs


@dataclass
class _ScoredByUser(Task):
    """Stands in for a task. What is decoded from a row is the score that the function gave it."""

    function: str = ""

    @property
    def metric(self) -> str:
        return self.function

    def compare(self, prediction: Any, label: Any) -> Any:
        return prediction

    def measure(self, compared: list[Any], weights: Array) -> Measures:
        return Measures({self.function: mean(compared, weights)}, np.array(compared))

    def agreement(self, prediction: Any, expected: Any) -> float:
        return float(np.isclose(prediction, expected))

    def is_right_or_wrong(self, labelled: bool) -> bool:
        return True


class Scoring(DataModel):
    """All that it takes to score a cell on a model's data."""

    split: Split
    batch_size: int
    task: TaskSpec
    class_names: list[str] = []
    files: list[Tensor] = []  # of the preprocessor, which the task may read
    constants: list[Tensor] = []  # the inputs that are the same for every request
    user_metric: UserMetric | None = None
    expected: Answers | None = None  # the reference's

    def build_task(self) -> Task:
        if self.user_metric:
            return _ScoredByUser(outputs=None, function=self.user_metric.name)
        return self.task.build(self.class_names, {file.name: file.file for file in self.files})

    @property
    def labelled(self) -> bool:
        return self.split.labelled or bool(self.user_metric) or self.task.kind.is_teacher_forced

    @property
    def metric(self) -> str:
        return self.build_task().metric if self.labelled else self.build_task().agreement_name

    def scores(self, answers: Answers, expected: Answers | None = None) -> Scores:
        """Score answers against the reference's, or against other `expected` ones."""
        task, samples, expected = self.build_task(), self.split.samples, expected or self.expected
        assert expected
        weights = np.array([sample.frequency for sample in samples])
        by_label, by_answer = _ClassTally(task), _ClassTally(task)
        compared: tuple[list[Any], list[Any]] = [], []
        agreements, lengths = [], []
        with (
            reading_values(answers.values.file) as ours,
            reading_values(expected.values.file) as theirs,
        ):

            def decoded(rows: list[RowNumber]) -> list[list[Any]]:
                sides = (ours, answers), (theirs, expected)
                return [
                    [read(side.starts[part][row]) for part, row in rows] for read, side in sides
                ]

            corpus = self.split.corpus
            tasks = [task.with_corpus(rows) for rows in decoded(corpus)] if corpus else [task, task]
            for sample, label in zip(samples, self.split.labels(), strict=True):
                try:
                    prediction, reference = both = [*map(task.combine, decoded(sample.rows))]
                    label = reference if task.is_teacher_forced else label
                    agreements.append(task.agreement(prediction, reference))
                    lengths.append(task.length(reference))
                    by_answer.add(prediction, reference, task.as_label(reference), sample.frequency)
                    if self.labelled:
                        by_label.add(prediction, reference, label, sample.frequency)
                        for side, own_task, own in zip(compared, tasks, both, strict=True):
                            side.append(own_task.compare(own, label))
                except ValueError as error:
                    raise CellError(f"{sample.place}: {error}", phase="score") from error
        agreement, length = np.array(agreements, np.float64), np.array(lengths, np.float64)
        scores = {task.agreement_name: mean(agreements, weights * length)}
        cell, reference = Measures(scores, agreement, length), Measures({}, np.ones(len(samples)))
        if self.labelled:
            cell, reference = (task.measure(side, weights) for side in compared)
        changed = 1.0 * (agreement < task.unchanged_from)
        length = np.ones(len(samples)) if cell.length is None else 1.0 * cell.length
        scored = Scored(cell.by_sample, reference.by_sample, changed, length)
        only_0_or_1 = bool(np.isin(scored[:2], (0, 1)).all() and not np.ptp(length))
        also_bounded = None
        if cell.also_bounded and reference.also_bounded:
            name, by_sample = cell.also_bounded
            also_bounded = self._sum(
                Scored(by_sample, reference.also_bounded[1], changed, length), name
            )
        return self._sum(
            scored,
            self.metric,
            task=self.task.name,
            scores=cell.scores | ({} if self.user_metric else scores),
            reference_scores=reference.scores,
            binary=task.is_right_or_wrong(self.labelled) and only_0_or_1,
            pooled=cell.pooled,
            custom=self.user_metric is not None,
            worst_sample=samples[int(np.argmax(scored.reference - scored.score))].place,
            chance=reference.chance,
            also_bounded=also_bounded,
            by_label=by_label.classes(),
            by_answer=by_answer.classes(),
        )

    def _sum(self, scored: Scored, metric: str, **fields: object) -> Scores:
        split = self.split
        weights = np.array([sample.frequency for sample in split.samples])
        return sum_scores(
            scored,
            weights,
            split.identity,
            split.rows,
            metric=metric,
            distinct=split.distinct,
            **fields,
        )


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
        changed=scored.changed @ frequencies * samples / frequencies.sum(),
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
        **new.model_dump(
            include={"metric", "samples", "distinct", "custom", "pooled", "task", "scores"}
        ),
        also_bounded=old.also_bounded
        and new.also_bounded
        and between(old.also_bounded, new.also_bounded),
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


class _ClassTally:
    """How much of each class a cell and the reference find."""

    def __init__(self, task: Task) -> None:
        self._task = task
        # By class: its size, what each of the two found, and its plain size with its square.
        self._sums = defaultdict[int, list[float]](lambda: [0] * 5)

    def add(self, prediction: Any, reference: Any, label: Any, frequency: float) -> None:
        ours, theirs = (self._task.recalls(side, label) for side in (prediction, reference))
        for number, (expected, size) in theirs.items():
            found = ours.get(number, (0, 0))[0]
            terms = (
                frequency * size,
                frequency * found,
                frequency * expected,
                size,
                float(size) ** 2,
            )
            self._sums[number] = [sum(pair) for pair in zip(self._sums[number], terms, strict=True)]

    def classes(self) -> Classes:
        recalls = [
            ClassRecall(
                name=self._task.class_name(number) if number >= 0 else str(number),
                samples=round(samples, 1),
                recall=round(found / size, 4),
                reference_recall=round(expected / size, 4),
            )
            for number, (size, found, expected, plain, squares) in sorted(self._sums.items())
            if (samples := plain**2 / squares) >= _FEWEST_IN_CLASS  # Kish's effective number
        ]
        return Classes(count=len(self._sums), recalls=recalls)
