"""Each task's metrics against the field's own implementation, and their intervals' coverage."""

import contextlib
import io
from importlib import import_module
from importlib.util import find_spec
from typing import get_args

import numpy as np
import pytest
from predictions import scores_of_predictions
from scipy import stats
from support import require

from harness.matrix.models import TaskName
from harness.quality.scoring import Scored, sum_scores
from harness.quality.verdict import judge, quality_of
from harness.tasks.catalog import TaskSpec
from harness.tasks.classification import Classification
from harness.tasks.detection import Detection
from harness.tasks.embedding import Embedding
from harness.tasks.multi_label import MultiLabel
from harness.tasks.question_answering import QuestionAnswering
from harness.tasks.regression import Regression
from harness.tasks.reranking import Reranking
from harness.tasks.segmentation import Segmentation
from harness.tasks.speech_recognition import SpeechRecognition
from harness.tasks.token_classification import TokenClassification

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def oracle(name):
    require(find_spec(name.partition(".")[0]), "needs the oracles extra")
    return import_module(name)


def measured(task, predictions, labels, weights=None):
    compared = [task.compare(*pair) for pair in zip(predictions, labels, strict=True)]
    return task.measure(compared, np.ones(len(compared)) if weights is None else weights)


def scores(task, predictions, labels):
    """Also check that the samples' values add up to the metric, as the interval needs."""
    found = measured(task, predictions, labels)
    total = np.average(found.by_sample, weights=found.length)
    assert found.scores[task.metric] == pytest.approx(1 - total if task.metric == "wer" else total)
    return found.scores


def noisy(rng, labels, classes, share=0.3):
    return np.where(
        rng.random(np.shape(labels)) < share, rng.integers(0, classes, np.shape(labels)), labels
    )


def as_words(tags):
    return [[at, int(tag), 1, at, at + 1] for at, tag in enumerate(tags)]


def test_each_task_of_the_matrix_has_its_module():
    assert [TaskSpec(name=name).build().name for name in get_args(TaskName)] == [
        *get_args(TaskName)
    ]


def test_classes(rng):
    metrics, labels = oracle("sklearn.metrics"), rng.integers(0, 5, 200)
    predicted = noisy(rng, labels, 6)
    assert scores(Classification(count=6), predicted, labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        }
    )


def test_several_classes(rng):
    metrics, labels = oracle("sklearn.metrics"), rng.integers(0, 2, (200, 5))
    predicted = noisy(rng, labels, 2)
    found = scores(MultiLabel(count=5), [*map(np.flatnonzero, predicted)], labels)
    assert found == pytest.approx(
        {
            "f1": metrics.f1_score(labels, predicted, average="micro"),
            "accuracy": 1 - metrics.hamming_loss(labels, predicted),
        }
    )


def test_numbers(rng):
    labels = rng.integers(0, 6, 200) * 1.0
    predicted = labels + rng.normal(0, 1, 200)
    assert scores(Regression(), predicted, labels) == pytest.approx(
        {
            "pearson": stats.pearsonr(predicted, labels)[0],
            "spearman": stats.spearmanr(predicted, labels)[0],
            "mae": abs(predicted - labels).mean(),
        }
    )


def test_a_shift_that_no_correlation_sees_is_a_loss(tmp_path, rng):
    labels = rng.normal(0, 1, 200)
    reference = labels + rng.normal(0, 0.1, 200)
    sides = (reference + 0.3).tolist(), reference.tolist(), labels.tolist()
    quality = quality_of(scores_of_predictions(tmp_path, TaskSpec(name="regression"), *sides), 0.01)
    assert quality.drop == pytest.approx(0, abs=1e-6)
    name, reason = judge(quality, False, 0.01)
    assert (name, "mean absolute error rises" in reason) == ("lost", True)


@pytest.mark.parametrize("names", [TAGS, ["O", "B-PER", "I-PER", "E-PER", "S-PER"]])
def test_entities(rng, names):
    seqeval, labels = oracle("seqeval.metrics"), rng.integers(0, 5, (100, 9))
    predicted = noisy(rng, labels, 5)
    right, ours = (np.array(names)[tags].tolist() for tags in (labels, predicted))
    found = scores(TokenClassification(names, count=5), [*map(as_words, predicted)], labels)
    assert found == pytest.approx(
        {"f1": seqeval.f1_score(right, ours), "accuracy": seqeval.accuracy_score(right, ours)}
    )


def test_changed_counts_whole_answers(tmp_path):
    expected = np.zeros((10, 15), int)
    ours = expected.copy()
    ours[0, 0] = 1
    task = TaskSpec(name="token_classification", settings={"count": 5})
    sides = [[*map(as_words, tags)] for tags in (ours, expected)]
    found = scores_of_predictions(tmp_path, task, *sides, expected.tolist(), TAGS)
    assert quality_of(found, 0.01).changed == pytest.approx(0.1)


def test_masks(rng):
    metrics, labels = oracle("sklearn.metrics"), rng.integers(0, 3, (20, 8, 8))
    predicted = noisy(rng, labels, 4)
    labels[:, 0] = 255
    pixels = labels[:, 1:].ravel(), predicted[:, 1:].ravel()
    assert scores(Segmentation(count=9), predicted, labels) == pytest.approx(
        {
            "mean_iou": metrics.jaccard_score(*pixels, average="macro"),
            "accuracy": metrics.accuracy_score(*pixels),
        }
    )


def test_rankings_with_ties(rng):
    metrics, gains = oracle("sklearn.metrics"), rng.integers(0, 3, (30, 15))
    predicted = (gains + rng.normal(0, 1, gains.shape)).round()
    found = scores(Reranking(), predicted.tolist(), gains.tolist())
    assert found["ndcg_at_10"] == pytest.approx(metrics.ndcg_score(gains, predicted, k=10))
    assert found["accuracy"] == pytest.approx(np.mean((predicted > 0) == (gains > 0)))
    assert scores(Reranking(), [[3, 2, 1], [1, 2]], [[0, 0, 1], [0, 0]])["mrr"] == pytest.approx(
        1 / 3
    )


def test_retrieval(rng):
    metrics, corpus = oracle("sklearn.metrics"), rng.normal(size=(60, 8))
    queries = corpus[:20] + rng.normal(0, 1.5, (20, 8))
    task = Embedding(searches=True).with_corpus(list(corpus))
    found = scores(task, queries[:, None], [[[number, 1]] for number in range(20)])
    cosines, gains = metrics.pairwise.cosine_similarity(queries, corpus), np.eye(20, 60)
    assert found["ndcg_at_10"] == pytest.approx(metrics.ndcg_score(gains, cosines, k=10))
    in_top = metrics.top_k_accuracy_score(range(20), cosines, k=10, labels=range(60))
    assert found["recall_at_10"] == pytest.approx(in_top)


def test_padding_is_not_pooled():
    [row] = Embedding().encode(dict, {"attention_mask": np.array([1, 1, 0])})
    assert Embedding().decode([np.float32([[1, 0], [3, 2], [9, 9]])], row.context).tolist() == [
        2,
        1,
    ]


def test_an_embedding_beside_the_scores_is_not_taken_for_them():
    task = Classification()
    task.fit([("dense_1", np.zeros((1, 24))), ("dense_2", np.zeros((1, 4)))], [3])
    assert (task.outputs, task.count) == ([1], 4)


def test_spans():
    answers = ["The Eiffel tower!", "in Paris, France", "", "Rome"]
    labels = [["Eiffel Tower"], ["Paris", "Lyon"], [], ["Milan"]]
    assert scores(QuestionAnswering(), answers, labels) == {"f1": 2.5 / 4, "exact_match": 0.5}


def test_a_span_ends_after_its_start_and_has_at_most_30_tokens():
    starts, ends = np.zeros((2, 43))
    starts[[0, 3]], ends[[0, 2, 32, 33]] = 9, [9, 8, 1, 5]
    context = [3, [[2 * at, 2 * at + 1] for at in range(40)], "x " * 40]
    assert len(QuestionAnswering().decode([starts, ends], context)[1].split()) == 30


def test_word_errors():
    jiwer = oracle("jiwer")
    heard, said = (
        ["the cat sat", "on mat now", "hello"],
        ["the cat sat down", "on the mat", "hello"],
    )
    found = scores(SpeechRecognition(), heard, said)
    assert (found["wer"], found["cer"]) == pytest.approx(
        (jiwer.wer(said, heard), jiwer.cer(said, heard))
    )
    assert (
        scores(
            SpeechRecognition(), ["MISTER LEE WON'T PAY TWENTY ONE"], ["Mr. Lee will not pay 21."]
        )["wer"]
        == 0
    )
    assert scores(SpeechRecognition(english=False), ["今天天汽"], ["今天天气。"])["wer"] == 0.25


def pictures(rng, count):
    """Give predictions, and labels with some crowds, in shares of a picture."""
    predictions, labels = [], []
    for objects in rng.integers(0, 6, count):
        corner, classes = rng.uniform(0, 0.6, (objects, 2)), rng.integers(0, 3, objects)
        boxes = np.hstack([corner, corner + rng.uniform(0.15, 0.4, (objects, 2))])
        labels.append(np.column_stack([classes, boxes, rng.random(objects) < 0.1]))
        near = boxes.repeat(2, axis=0) + rng.normal(0, 0.02, (2 * objects, 4))
        predictions.append(
            np.column_stack([near, rng.random(2 * objects), noisy(rng, classes.repeat(2), 4, 0.2)])
        )
    return predictions, labels


def test_boxes(rng):
    coco, evaluation = oracle("pycocotools.coco").COCO(), oracle("pycocotools.cocoeval")
    predictions, labels = pictures(rng, 40)

    def entry(picture, number, box):
        return {
            "image_id": picture,
            "category_id": int(number),
            "bbox": [*100 * box[:2], *100 * (box[2:] - box[:2])],
        }

    truth = [
        entry(at, row[0], row[1:5]) | {"iscrowd": int(row[5]), "area": 1}
        for at, rows in enumerate(labels)
        for row in rows
    ]
    found = [
        entry(at, row[5], row[:4]) | {"score": row[4]}
        for at, rows in enumerate(predictions)
        for row in rows
    ]
    coco.dataset = {
        "info": {},
        "images": [{"id": at} for at in range(40)],
        "categories": [{"id": number} for number in range(4)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(truth, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        theirs = evaluation.COCOeval(coco, coco.loadRes(found), "bbox")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [*scores(Detection(), predictions, labels).values()] == pytest.approx(theirs.stats[:2])


def test_a_pictures_value_is_its_effect_on_the_map(rng):
    predictions, labels = pictures(rng, 12)
    whole = measured(Detection(), predictions, labels)
    without = [
        measured(
            Detection(), predictions[:at] + predictions[at + 1 :], labels[:at] + labels[at + 1 :]
        ).scores["map"]
        for at in range(12)
    ]
    assert whole.by_sample - whole.by_sample.mean() == pytest.approx(
        11 * (np.mean(without) - np.array(without))
    )
    twice = measured(Detection(), predictions, labels, np.full(12, 2.0))
    assert twice.scores == pytest.approx(whole.scores)


def spoiled_entities(rng, count):
    labels = [
        rng.choice(5, rng.integers(3, 30), p=[0.8, 0.06, 0.04, 0.06, 0.04]) for _ in range(count)
    ]
    reference = [noisy(rng, tags, 5, 0.03) for tags in labels]
    ours = [noisy(rng, tags, 5, 0.3 * (rng.random() < 0.03)) for tags in reference]
    return (
        TokenClassification(TAGS, count=5),
        [*map(as_words, ours)],
        [*map(as_words, reference)],
        labels,
    )


def spoiled_boxes(rng, count):
    reference, labels = pictures(rng, count)
    return (
        Detection(),
        [boxes[rng.random(len(boxes)) > 0.03] for boxes in reference],
        reference,
        labels,
    )


def spoiled_numbers(rng, count):
    labels = rng.normal(size=count)
    reference = labels + rng.normal(0, 0.5, count)
    return Regression(), reference + rng.standard_t(4, count) * 0.1, reference, labels


@pytest.mark.parametrize(
    ("draw", "count", "repeats"),
    [(spoiled_entities, 300, 200), (spoiled_numbers, 300, 200), (spoiled_boxes, 100, 60)],
)
def test_the_interval_of_a_metric_that_only_a_whole_set_has_covers_the_truth(
    rng, draw, count, repeats
):
    task, ours, theirs, labels = draw(rng, 1500)
    sides = [
        [task.compare(*pair) for pair in zip(side, labels, strict=True)] for side in (ours, theirs)
    ]
    cell, reference = (task.measure(side, np.ones(1500)).scores[task.metric] for side in sides)
    misses, ones = [], np.ones(count)
    for _ in range(repeats):
        chosen = rng.integers(0, 1500, count)
        values = [task.measure([side[at] for at in chosen], ones).by_sample for side in sides]
        found = sum_scores(
            Scored(*values, ones, ones), ones, "", count, metric=task.metric, pooled=True
        )
        low, high = quality_of(found, 0.01).drop_interval
        misses.append((reference - cell < low, reference - cell > high))
    assert np.max(np.mean(misses, axis=0)) <= 0.05  # 2.5% is promised for each end


def test_scores_come_highest_first_and_a_shared_name_has_its_higher_one():
    task = Classification(classes=["crane", "hen", "crane"])
    scores = task.details([np.float32([0.5, 0.375, 0.125])])["scores"]
    assert list(scores.items()) == [("crane", 0.5), ("hen", 0.375)]
