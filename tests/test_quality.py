"""The verdict on quality, and inputs on which a careless one would prove something false."""

import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from journals import Synthetic
from predictions import scores_of_predictions
from scipy import stats
from support import harness, onnx_model

import harness as api
from harness.build.exporter import Exporter
from harness.build.models import describe_model
from harness.data.sampling import choose, hashes_with_labels
from harness.matrix.reading import load_matrix
from harness.quality.intervals import tango
from harness.quality.records import Check
from harness.quality.scoring import Scored, sum_scores
from harness.quality.task_from_outputs import unknown
from harness.quality.verdict import candidate_alphas, judge, quality_of
from harness.report.grid import grid_markdown
from harness.report.page import render
from harness.results.changes import changes
from harness.results.records import Gate
from harness.system.cache import Cache
from harness.system.progress import Progress
from harness.tasks.catalog import TaskSpec

RELEASED = Path(__file__).with_name("format1_later")
INT8 = {"precision": "int8"}
DYNAMIC = {"name": "int8", "runtime": "ort", **INT8, "options": {"quantization": "dynamic"}}


def scores_of(score, reference, length=1, frequency=1, **fields):
    score, reference, length, frequency = np.broadcast_arrays(score, reference, length, frequency)
    scored = Scored(score * 1.0, reference * 1.0, 1.0 * (score != reference), length * 1.0)
    fields = {"metric": "accuracy", "distinct": len(score), **fields}
    return sum_scores(scored, frequency * 1.0, "same", int(frequency.sum()), **fields)


def losing(lost, count, gained=0):
    """Right-or-wrong answers, of which the reference gets a fifth wrong."""
    reference = np.arange(count) < 0.8 * count
    score = reference.copy()
    score[:lost], score[count - gained :] = False, True
    return scores_of(score, reference, binary=True)


def verdict_on(scores, max_drop=0.01, exact=False, **keys):
    return judge(quality_of(scores, max_drop, **keys), exact, max_drop)


@pytest.fixture
def scored(tmp_path):
    """Score answers as a cell's are."""

    def scored(answers, expected, labels=None, classes=None, task=None):
        name = "segmentation" if np.ndim(answers) > 1 else "classification"
        task = task or TaskSpec(name=name, settings={"count": classes})
        given = (
            list(a) if np.ndim(a) > 1 else np.asarray(a).tolist()
            for a in (answers, expected, labels)
        )
        return scores_of_predictions(tmp_path, task, *given, classes=["cat", "dog", "fox"])

    return scored


@pytest.mark.parametrize("count", [50, 300, 2000])
@pytest.mark.parametrize(("worse", "better"), [(0.5, 0), (1, 0), (3, 0), (5, 0), (2, 2), (1, 4)])
def test_tangos_interval_covers_the_truth_when_few_answers_change(count, worse, better):
    """`worse` and `better` are the expected numbers of changes."""
    chances = [worse / count, better / count, 1 - (worse + better) / count]
    counts = np.array([(*pair, count - sum(pair)) for pair in np.ndindex(20, 20)])
    low, high = np.array([tango(lost, gained, count) for lost, gained, _ in counts]).T
    covers = (low <= (worse - better) / count) & ((worse - better) / count <= high)
    # Counts are discrete. Wald's interval covers 39% at 0.5 changes.
    assert stats.multinomial.pmf(counts, count, chances) @ covers >= 0.9


def test_with_no_change_the_interval_is_not_empty():
    assert tango(0, 0, 300) == pytest.approx((-0.01264, 0.01264), abs=1e-5)


POPULATIONS = {
    "smooth": lambda rng, n: (rng.gamma(2, 0.002, n), 1),
    "skewed drops": lambda rng, n: (np.minimum(1, rng.lognormal(-6, 1.2, n)), 1),
    "skewed lengths": lambda rng, n: (1.0 * (rng.random(n) < 0.1), rng.lognormal(0, 1.2, n)),
    "long ones lose": lambda rng, n: (
        1.0 * (rng.random(n) < (lengths := rng.lognormal(0, 1, n)) / 20),
        lengths,
    ),
    "rare failures": lambda rng, n: (np.maximum(rng.gamma(2, 0.001, n), rng.random(n) < 0.012), 1),
}


@pytest.mark.parametrize(
    ("name", "count"),
    [*itertools.product(list(POPULATIONS)[:4], (60, 400)), ("rare failures", 400)],
)
def test_the_interval_of_smooth_scores_covers_the_truth(name, count):
    rng, draw = np.random.default_rng(0), POPULATIONS[name]
    drops, lengths = np.broadcast_arrays(*draw(rng, 10**6))
    truth, misses = np.average(drops, weights=lengths), []
    for _ in range(300):
        drops, lengths = draw(rng, count)
        low, high = quality_of(scores_of(1 - drops, 1, lengths), 0.01).drop_interval
        misses.append((truth < low, truth > high))
    assert np.max(np.mean(misses, axis=0)) <= 0.04  # 2.5% is promised for each end


def test_a_smooth_score_is_proven_on_few_samples_and_says_what_it_assumes():
    def cosines(count):
        drops = np.random.default_rng(0).uniform(0.001, 0.005, count)
        return scores_of(1 - drops, 1, metric="cosine", worst_sample="row 7")

    assert verdict_on(cosines(10)).name == "unproven"
    assert "about 30 samples could prove it" in verdict_on(cosines(10)).reason
    assert verdict_on(cosines(60)) == (
        "kept",
        "it may lose up to 0.4 points of cosine, assuming that unseen samples are like these 60",
    )
    assert verdict_on(cosines(2000)) == ("kept", "it may lose up to 0.5 points of cosine")
    quality = quality_of(cosines(60), 0.01)
    assert quality.worst_sample == "row 7"
    assert quality.worst_sample_drop == pytest.approx(0.005, rel=0.02)


@pytest.mark.parametrize(
    ("scores", "exact", "verdict"),
    [
        (losing(60, 2000), True, "lost"),
        (losing(60, 2000), False, "lost"),
        (losing(20, 2000), True, "unproven"),  # it loses something, perhaps more than is allowed
        (losing(1, 20), True, "kept"),
        (losing(0, 20), False, "unproven"),
        (losing(2, 2000, gained=2), False, "kept"),
    ],
)
def test_no_exemption_overrides_a_proven_loss(scores, exact, verdict):
    assert verdict_on(scores, exact=exact).name == verdict


def test_a_lower_precision_is_not_exempt_for_rows_that_show_no_error():
    run = Synthetic()
    run.cell("a-cpu-int8", 10, spec=INT8, scores=losing(0, 100), check=Check(error=0))
    run.cell("b-cpu", 30, scores=losing(0, 100))
    assert [cell.quality.verdict for cell in run.results().cells] == ["unproven", "kept"]


def test_a_cell_that_could_not_be_scored_is_not_recommended_beside_others():
    run = Synthetic()
    run.cell("a-cpu-int8", 10, spec=INT8)
    run.cell("b-cpu", 30, scores=losing(0, 100))
    assert run.results().recommendations[0].target == api.pick(run.results()).target == "b-cpu"


def test_frequent_rows_are_always_chosen_and_count_as_often_as_they_occur():
    rng, shares = np.random.default_rng(0), []
    for _ in range(20):
        hashes = rng.integers(0, 2**64, 14_001, np.uint64)
        rows = np.append(hashes[1:], hashes[:1].repeat(6000))
        choice, shuffled = choose(rows, 2128), rng.permutation(rows)
        assert list(shuffled[choose(shuffled, 2128).rows]) == list(rows[choice.rows])
        frequencies, place = choice.frequencies(2000), choice.counts.index(6000)
        assert place < 2000
        shares.append(frequencies[place] / sum(frequencies))
    assert shares == pytest.approx([0.3] * 20, abs=0.02)


def test_one_input_with_many_labels_is_not_chosen_all_or_none():
    inputs = np.append(np.arange(1, 701, dtype=np.uint64) * 2**54, np.zeros(300, np.uint64))
    rows = choose(hashes_with_labels(inputs, np.arange(1000, dtype=np.uint64)), 200).rows
    assert np.mean(np.array(rows) >= 700) == pytest.approx(0.3, abs=0.08)


def test_a_frequent_row_that_keeps_its_answer_blocks_nothing():
    frequency = np.append(6000, np.full(1999, 7))
    assert verdict_on(scores_of(np.ones(2000), 1, 1, frequency, binary=True)).name == "kept"


@pytest.mark.parametrize(
    ("labels_of", "shares", "fit"),
    [
        (lambda right, rng: right, [1 / 3] * 3, True),
        (lambda right, rng: (right + 1) % 3, [1 / 3] * 3, False),
        (lambda right, rng: rng.permutation(right), [0.95, 0.05], False),  # yet 90% are right
        (lambda right, rng: rng.permutation(right), [0.5, 0.5, *[0] * 98], False),
        (lambda right, rng: right, [0.998, 0.002], True),
        (lambda right, rng: right, [1, 0], True),
        (
            lambda right, rng: np.where(rng.random(2000) < 0.15, right, right[::-1]),
            [0.01] * 100,
            True,
        ),
    ],
)
def test_labels_that_the_reference_does_not_fit_prove_nothing(scored, labels_of, shares, fit):
    rng = np.random.default_rng(0)
    expected = rng.choice(len(shares), 2000, p=shares)
    labels = labels_of(expected, rng)
    answers = np.where(expected == labels, expected, 0)  # it loses none that the reference has
    quality = quality_of(scored(answers, expected, labels, len(shares)), 0.01)
    name, reason = judge(quality, False, 0.01)
    assert (quality.labels_fit, name) == (fit, "kept" if fit else "lost")
    assert quality.score == pytest.approx(np.mean(answers == labels))
    assert reason.startswith("the labels do not fit") != fit


def test_an_absurd_word_error_rate_proves_nothing_and_a_users_metric_is_exempt():
    changed = {"changed": 100.0}
    for custom, verdict in ((False, "lost"), (True, "kept")):
        scores = scores_of(np.zeros(100), 0, metric="wer", custom=custom)
        scores.by_sample.changed[:] = [1] * 100
        assert verdict_on(scores.replace(**changed)).name == verdict


@pytest.mark.parametrize("labelled", [True, False])
def test_a_lost_class_is_a_loss_and_is_named(scored, labelled):
    expected = np.where(np.arange(2000) < 8, 2, np.arange(2000) % 2)
    scores = scored(expected % 2, expected, expected if labelled else None, 3)
    assert verdict_on(scores) == (
        "lost",
        "it loses class fox: it finds 0% of it, where the reference finds 100%, in 8 samples",
    )


def test_a_lost_class_of_pixels_is_a_loss(scored):
    masks = np.zeros((500, 32, 32), np.int64)
    masks[:, 3, :2] = 1
    assert verdict_on(scored(masks * 0, masks, masks, 2)).name == "lost"
    assert "loses class dog" in verdict_on(scored(masks * 0, masks, None, 2)).reason


def test_small_classes_raise_no_false_alarm(scored):
    rng = np.random.default_rng(0)
    for size in (2, 4, 10):
        labels = np.arange(1000).repeat(size)
        # Hard classes change their answers both ways, and three small ones are lost by chance.
        expected, answers = (
            np.where((labels < 50) & (rng.random(len(labels)) < 0.5), 999, labels) for _ in range(2)
        )
        answers[(labels >= 50) & (labels < 53) & (size < 10)] = 999
        assert verdict_on(scored(answers, expected, labels, 1000), 0.02).name == "kept"


def test_scores_beside_boxes_are_judged_at_their_own_scale(scored):
    rng = np.random.default_rng(0)
    expected = np.float32(rng.random((40, 7, 50)) * np.repeat([640, 1], [4, 3])[:, None])
    ruined = expected * np.float32([1] * 4 + [0] * 3)[:, None]
    assert verdict_on(scored(ruined, expected, task=TaskSpec(name="unknown"))).name == "kept"
    assert verdict_on(scored(ruined, expected, task=unknown(0, "output0", expected))).name == "lost"


@pytest.mark.parametrize("in_turn", [False, True])
def test_twelve_borderline_candidates_do_not_buy_a_pass(in_turn):
    """Each loses just more than is allowed. The chances are exact, from the binomial's."""
    count, counts = 2000, range(25)
    alphas = candidate_alphas([losing(lost, count) for lost in range(12)], in_turn)

    def chance_of_a_pass(alpha):
        passing = [n for n in counts if verdict_on(losing(n, count), alpha=alpha).name == "kept"]
        return stats.binom.pmf(passing, count, 0.0101).sum()

    assert 0.005 < 1 - np.prod([1 - chance_of_a_pass(alpha) for alpha in alphas]) <= 0.05


def test_results_allow_for_their_other_candidates_unless_those_answer_alike():
    def verdicts(losses):
        run = Synthetic()
        for number, lost in enumerate(losses):
            run.cell(f"a{number}-cpu", 10, spec=INT8, scores=losing(lost, 2000))
        return [cell.quality.verdict for cell in run.results().cells]

    assert verdicts([10] * 12) == ["kept"] * 12
    assert verdicts(range(10, 22)) == ["unproven"] * 12


def test_the_grid_and_the_report_mark_what_is_recommended_and_what_lost():
    run = Synthetic()
    run.cell("a-cpu-int8", 10, spec=INT8, scores=losing(60, 2000), check=Check(error=0.1))
    run.cell("b-cpu", 30, scores=losing(0, 2000))
    results = run.results()
    lost, recommended = [row for row in grid_markdown(results).splitlines() if "-cpu" in row][:2]
    assert ("quality lost" in lost, "**" in lost) == (True, False)
    assert "recommended**" in recommended
    lost, recommended = [row for row in render(results).splitlines() if 'scope="row"' in row]
    assert ('class="bad"' in lost, "quality lost" in lost) == (True, True)
    assert ('class="best"' in recommended, "recommended" in recommended) == (True, True)
    assert results.columns()[0].best.target == "b-cpu"


def test_released_results_are_judged_as_far_as_their_journals_allow():
    results = api.load(RELEASED / "data")
    qualities = {cell.model: cell.quality for cell in results.cells if cell.target == "dynamic"}
    assert {model: quality.verdict for model, quality in qualities.items()} == {
        "labelled": "kept", "own": "kept", "shifted": "unproven", "repeated": "unproven",
        "bare": "unproven", "boxes": "unproven",
    }  # fmt: skip
    assert qualities["shifted"].reason.startswith("the labels do not fit")
    assert "do not say in which output" in qualities["boxes"].reason
    assert {cell.quality.verdict for cell in results.cells if cell.target == "ort-cpu"} == {"kept"}
    weighted = api.load(RELEASED / "generated").cell(target="ort-cpu-int8").quality
    assert "measure it again" in weighted.reason


@pytest.mark.parametrize("stored_by_sample", [True, False])
@pytest.mark.parametrize(
    ("lost", "count", "verdict", "codes"),
    [(1500, 2000, "regression", (1, 1, 1)), (1, 100, "inconclusive", (0, 0, 1))],
)
def test_two_runs_are_compared_by_quality(stored_by_sample, lost, count, verdict, codes):
    def results(identity, scores):
        run = Synthetic()
        run.workload(identity=identity)
        own = scores.replace(**{} if stored_by_sample else {"by_sample": None})
        run.cell("ort-cpu", 10, scores=own)
        return run.results()

    old, new = results("old", losing(0, count)), results("new", losing(lost, count))
    usual, given = (changes(old, new, Gate(fail_above=1, max_drop=d), 0) for d in (None, 0.01))
    assert (usual.cells[0].verdict, usual.passed) == (verdict, False)
    assert (usual.exit_code(False), usual.exit_code(True), given.exit_code(True)) == codes
    assert changes(old, old, Gate(fail_above=1), 0).passed


def fragile(folder):
    """A large x[0] decides between classes 0 and 1. A small x[1], which int8 loses, means 2."""
    w = np.zeros((16, 3), np.float32)
    w[0, 0], w[0, 1], w[1, 2] = -1, 1, 2000
    text = "net (float[batch,16] x) => (float[batch,3] logits) { logits = MatMul(x, w) }"
    return onnx_model(folder / "net.onnx", text, w=w)


def fragile_rows(count):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((count, 16), np.float32), rng.integers(0, 2, count)
    x[:, 0], x[:, 1] = (2 * y - 1) * rng.uniform(60, 100, count), 0
    return x, y


def measured(folder, model, data, targets=(DYNAMIC,), **keys):
    out = folder / f"out-{len(list(folder.glob('out-*')))}"
    return api.measure_model(model, out, data=data, targets=list(targets), trials=1, runs=2, **keys)


@pytest.mark.slow
def test_a_row_that_fills_a_third_of_the_file_is_scored_so_in_any_order(tmp_path):
    x, y = fragile_rows(701)
    x[0, 1], y[0], rows = 0.1, 2, np.append(np.zeros(299, int), np.arange(701))
    qualities = []
    for order in (rows, rows[::-1]):
        np.savez(tmp_path / "data.npz", x=x[order], y=y[order])
        data = {"file": tmp_path / "data.npz", "samples": 300}
        qualities.append(measured(tmp_path, fragile(tmp_path), data).cells[0].quality)
    assert qualities[0] == qualities[1]
    assert (qualities[0].verdict, qualities[0].drop) == ("lost", pytest.approx(0.3, abs=0.03))


def test_an_output_that_is_not_scored_keeps_its_tolerance_and_nothing_is_held_back(tmp_path):
    normal = np.random.default_rng(0).standard_normal
    w, a, b = (normal(shape, np.float32) for shape in ((16, 4), (16, 32), (32, 4)))
    a[:, 0], b[0] = a[:, 0] * 3000, 0
    text = """net (float[batch,16] x) => (float[batch,4] logits, float[batch,4] boxes) {
        logits = MatMul(x, w)  h = MatMul(x, a)  boxes = MatMul(h, b) }"""
    x = normal((200, 16), np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=(x @ w).argmax(1))
    model = onnx_model(tmp_path / "net.onnx", text, w=w, a=a, b=b)
    [cell] = measured(tmp_path, model, tmp_path / "data.npz").cells
    assert (cell.status, cell.quality.verdict, cell.quality.samples) == ("mismatch", "lost", 200)
    assert cell.reason.startswith("output boxes has a relative error")


@pytest.mark.slow
def test_what_a_users_functions_import_is_never_stale_and_is_deployed(tmp_path):
    x, y = fragile_rows(50)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "own.py").write_text(
        "def score(outputs, label):\n    import scoring_helper\n    return scoring_helper.SCORE\n"
        "def prepare(arrays):\n    import sign_helper\n    return arrays['x'] * sign_helper.SIGN\n"
    )
    functions = {"metric": f"{tmp_path}/own.py:score", "preprocessor": f"{tmp_path}/own.py:prepare"}
    data, identities = {"file": tmp_path / "data.npz", **functions}, set()
    for score, sign in ((0.5, 1), (0.2, 1), (0.2, -1)):
        (tmp_path / "scoring_helper.py").write_text(f"SCORE = {score}")
        (tmp_path / "sign_helper.py").write_text(f"SIGN = {sign}")
        results = measured(tmp_path, fragile(tmp_path), data, ["ort-cpu"])
        quality = results.cells[0].quality
        assert (quality.reference_score, quality.drop) == (pytest.approx(score), 0)
        identities.add(results.workloads[0].identity)
    assert len(identities) == 3
    assert "has changed" in harness("pick", tmp_path / "out-1", "--out", tmp_path / "old").stderr
    assert harness("pick", tmp_path / "out-2", "--out", tmp_path / "new").code == 0
    (tmp_path / "sign_helper.py").unlink()
    predict = runpy.run_path(str(tmp_path / "new/run.py"))["load_predictor"]()
    assert np.argmax(predict({"x": x[0]})) == 1 - y[0]


@pytest.mark.parametrize("labelled", [True, False])
def test_compare_fails_a_ruined_model_and_opens_with_that(tmp_path, labelled):
    text = "net (float[batch,16] x) => (float[batch,16] logits) { logits = MatMul(x, w) }"
    eye, x = np.eye(16, dtype=np.float32), np.random.default_rng(0).random((100, 16), np.float32)
    old, new = (
        onnx_model(tmp_path / f"{n}.onnx", text, w=w) for n, w in enumerate((eye, eye[::-1]))
    )
    np.savez(tmp_path / "data.npz", x=x, **({"y": x.argmax(1)} if labelled else {}))
    flags = "-t", "ort-cpu", "--data", tmp_path / "data.npz", "--trials", 1, "--max-drop", "1%"

    done = harness("compare", old, new, *flags, "--out", tmp_path / "out")
    assert (done.code, done.stdout.split()[:2]) == (1, ["Verdict", "Failed:"])
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.partition("<main>")[2].partition("<b>")[2].startswith("Failed:")
    assert "deploy" not in page + (tmp_path / "out/grid.md").read_text(encoding="utf-8")
    if labelled:
        done = harness("compare", old, old, *flags, "--strict", "--json", cwd=tmp_path)
        assert (done.code, json.loads(done.stdout)["cells"][0]["quality_verdict"]) == (0, "kept")


def test_the_samples_that_calibrate_guide_and_confirm_are_apart(tmp_path):
    x, y = fragile_rows(1000)
    np.savez(tmp_path / "data.npz", x=np.r_[x, x[:100]], y=np.r_[y, y[:100]])
    data = {"file": tmp_path / "data.npz", "held_back": 400, "guide": True}
    matrix = load_matrix({"models": [{"onnx": fragile(tmp_path), "data": data}]})
    found = describe_model(matrix, matrix.models[0], Exporter(Cache(), Progress(), 600)).data
    purposes = found.dataset.calibration, found.dataset.guiding.parts, found.dataset.scored.parts
    rows = [part.inputs[0].within(found.folder).read() for [part] in purposes]
    assert list(map(len, rows)) == [100, 100, 800]
    assert len(np.unique(np.concatenate(rows), axis=0)) == 1000
