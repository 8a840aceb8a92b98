"""The recommendation: its bound, the rounds that it takes, and its words in every output."""

import json
from pathlib import Path

import numpy as np
import pytest
from journals import Synthetic, rss
from scripted import echo_model, scripted
from support import harness, run_matrix, tiny_onnx

from harness import measure_model
from harness.engine import rounds as extra_runs
from harness.errors import BadInputError
from harness.matrix.naming import one_model
from harness.matrix.reading import load_matrix
from harness.report import page
from harness.report.advice import advice_of
from harness.stats.comparisons import Series
from harness.stats.stopping import FEWEST_ROUNDS, MAX_ROUNDS, StoppingRule, lead_of


def raced(rng, truth, noise):
    """As `trials: auto` runs a column: whether it settled, the leader's true cost, the rounds."""
    trials, due = [[] for _ in truth], range(len(truth))
    for number in range(MAX_ROUNDS):
        drift = rng.normal(0, 0.15)
        for at in due:
            trials[at].append((truth[at] * np.exp(drift + rng.normal(0, noise)), str(number)))
        cells = [Series.of(*zip(*own, strict=True)) for own in trials]
        if number + 1 >= FEWEST_ROUNDS and not (
            due := [*map(cells.index, StoppingRule().undecided(cells))]
        ):
            break
    lead = lead_of(cells, sequential=True)
    return lead.within <= 0.05, truth[cells.index(lead.leader)], number + 1


@pytest.mark.parametrize(
    ("cells", "gap", "noise", "columns"),
    [
        (2, 1.051, 0.06, 600),
        (2, 1.051, 0.15, 600),
        (2, 1.1, 0.15, 200),
        (4, 1.051, 0.05, 150),
        (12, 1.051, 0.04, 40),
    ],
)
def test_a_settled_recommendation_is_rarely_too_slow(cells, gap, noise, columns):
    rng = np.random.default_rng(0)
    outcomes = [raced(rng, [1] + [gap] * (cells - 1), noise) for _ in range(columns)]
    assert np.mean([settled and cost > 1.05 for settled, cost, _ in outcomes]) <= 0.05


def test_equal_cells_settle_in_a_few_rounds():
    rng = np.random.default_rng(0)
    settled, _, rounds = zip(*(raced(rng, [1, 1, 2.5], 0.015) for _ in range(100)), strict=True)
    assert all(settled)
    assert np.mean(rounds) < 4.5


def recommended(*cells, **settings):
    run = Synthetic(**settings)
    for target, ms, *fields in cells:
        run.cell(target, ms, **(fields[0] if fields else {}))
    results = run.results()
    [found] = results.recommendations
    return found, results


def test_a_cell_that_left_early_is_compared_in_the_rounds_that_it_shared():
    found, results = recommended(
        ("torch-cpu", [20, 20.2]), ("ort-cpu", [10, 10.1, 50, 50, 50]), trials="auto"
    )
    assert results.cell(target="torch-cpu").mean_ms < results.cell(target="ort-cpu").mean_ms
    assert (found.target, found.baseline, found.gain) == ("ort-cpu", "torch-cpu", pytest.approx(2))
    assert results.cell(target="torch-cpu").ratio == found.gain
    assert found.reason == "ort-cpu is fastest, and the next, torch-cpu, is 2.0x slower."


def test_extra_runs_count_in_the_ratio_and_not_in_the_mean():
    found, results = recommended(
        ("a-cpu", [10] * 3, {"extra_ns": [20_000_000] * 30}),
        ("b-cpu", [11] * 3, {"extra_ns": [10_000_000] * 30}),
    )
    assert found.target == "b-cpu"
    assert [(c.mean_ms, c.ratio) for c in results.cells] == [(10, pytest.approx(70 / 41)), (11, 1)]


@pytest.mark.parametrize(
    ("cells", "settled", "words"),
    [
        ([("a-cpu", 10), ("b-cpu", 10.2)], True, "no other target is likely to be faster"),
        ([("a-cpu", [10] * 3), ("b-cpu", [9.9, 10, 10.2])], True, "at most 3% slower than"),
        ([("a-cpu", [10, 12, 9]), ("b-cpu", [12, 10, 10])], False, "could be up to"),
        ([("a-cpu", [10]), ("b-cpu", [1000])], False, "with one trial that is unproven"),
        ([("a-cpu", 10), ("b-cpu", 700, {"other_load": 2})], False, "the machine was busy"),
        ([("a-cpu", 10)], True, "the only target"),
        (
            [("a-cpu-int8", 10, {"spec": {"precision": "int8"}}), ("b-cpu", 30), ("c-cpu", 40)],
            True,
            "has not been judged on data, and the best exact target is b-cpu, 3.0x slower",
        ),
    ],
)
def test_the_reason(cells, settled, words):
    found, _ = recommended(*cells)
    assert (found.target, found.settled) == (cells[0][0], settled)
    assert words in found.reason


def test_a_huge_gap_is_never_undecided():
    _, results = recommended(("a-cpu", [10]), ("b-cpu", [1000]))
    assert results.cell(target="b-cpu").standing == "slower"


@pytest.mark.parametrize(
    ("others", "words"),
    [
        ("bcd", "b-cpu, c-cpu and d-cpu are as good: memory 200/300/400 MB"),
        ("bcde", "b-cpu, c-cpu, d-cpu and e-cpu are as good: memory 200/300/400/500 MB"),
        ("bcdef", "b-cpu, c-cpu, d-cpu and 2 more are as good: memory 200/300/400 MB"),
    ],
)
def test_each_target_that_is_named_as_good_has_its_figures(others, words):
    cells = [
        (f"{name}-cpu", 10 + at / 15, {"rss_bytes": rss(100 * at)})
        for at, name in enumerate("a" + others, 1)
    ]
    [advice] = advice_of(recommended(*cells)[1])
    assert advice.what_separates.startswith(f"{words} against 100")


def test_every_output_gives_one_answer(tmp_path):
    run = Synthetic()
    for batch in (1, 4):
        run.cell("torch-cpu", 26 * batch, batch_size=batch, rss_bytes=rss(990, 776))
        run.cell("ort-cpu", 10 * batch, batch_size=batch, rss_bytes=rss(300))
        run.cell("openvino-cpu", 10.1 * batch, batch_size=batch, rss_bytes=rss(500))
    for target in ("torch-cuda", "torch-mps", "ort-cuda", "ort-directml", "openvino-gpu"):
        for batch in (1, 4, 128):
            run.stop(target, "unavailable", f"no {target} here", batch_size=batch)
    folder, reason = run.write(tmp_path), run.results().recommendations[0].reason

    screen, picked = harness("report", folder).stdout, harness("pick", folder).stdout
    files = [(folder / name).read_text(encoding="utf-8") for name in ("grid.md", "report.html")]
    for text in (screen, picked, *files):
        assert reason in " ".join(text.split())
    assert json.loads(harness("pick", folder, "--json").stdout)["picks"][0]["reason"] == reason
    assert "the next, openvino-cpu at batch 1" in picked
    assert len(screen.splitlines()) <= 30
    assert screen.index("ort-cpu") < screen.index("openvino-cpu") < screen.index("2.6x slower")
    for words in ("as good: memory 500 MB against 300", "harness tune matrix.yaml"):
        assert words in " ".join(screen.split())
    assert "no ort-cuda here" not in screen
    assert "no ort-cuda here" in harness("report", folder, "--verbose").stdout
    first_screen = files[1].partition('id="grid"')[0]
    for words in ("deploy ort-cpu", "300 MB", "2.6x faster", "It can be trusted"):
        assert words in first_screen
    assert "990 MB" in files[1]


def test_the_first_screen_tells_of_a_busy_machine():
    _, results = recommended(("a-cpu", 10, {"other_load": 2}), ("b-cpu", 20))
    assert "The machine was busy (a-cpu)" in page.render(results).partition('id="grid"')[0]


def test_auto_spends_its_rounds_on_the_contenders(tmp_path):
    times = {"a": 10, "b": 10.1, "far": 30}
    targets = [scripted(tmp_path, name, ms=ms) for name, ms in times.items()]
    done = run_matrix(
        tmp_path, models=[echo_model(tmp_path)], targets=targets, trials="auto", budget=0
    )
    trials = {name: done.cell(name)["trials"] for name in times}
    assert {name: len(own) for name, own in trials.items()} == {"a": 3, "b": 3, "far": 1}
    assert {name: len(own[-1]["extra_ns"]) for name, own in trials.items()} == {
        "a": 100, "b": 100, "far": 0,
    }  # fmt: skip
    assert {len(trial["samples_ns"]) for own in trials.values() for trial in own} == {3}
    assert done.results["recommendations"][0]["target"] == "a"


@pytest.mark.slow
def test_real_workers_make_extra_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(extra_runs, "_CLOSE", 1e6)  # however the twins' times come out
    twins = [{"name": name, "runtime": "ort"} for name in "ab"]
    results = measure_model(tiny_onnx(tmp_path), tmp_path / "out", targets=twins, budget=0)
    first = [cell.trials[0] for cell in results.cells]
    assert len(first[0].extra_ns) == len(first[1].extra_ns) > 0
    assert all(len(t.samples_ns) == 20 and min(t.samples_ns + t.extra_ns) > 0 for t in first)


@pytest.mark.parametrize(
    ("typed", "entry"),
    [
        ("resnet18", {"torchvision": "resnet18"}),
        ("resnet18.a1_in1k", {"timm": "resnet18.a1_in1k"}),
        ("timm/resnet18.a1_in1k", {"timm": "resnet18.a1_in1k"}),
        ("Qwen/Qwen2.5-0.5B", {"huggingface": "Qwen/Qwen2.5-0.5B"}),
        ("net.py:build", {"python": "net.py:build"}),
        ("mistyped/matrix.yaml", None),
        ("model.onxx", None),
    ],
)
def test_a_name_in_place_of_a_file(typed, entry):
    assert one_model(Path(typed)) == (entry and {"models": [entry]})


def test_a_checkpoint_is_explained():
    with pytest.raises(BadInputError, match=r"python: 'net.py:Net', weights: net.pt"):
        one_model(Path("net.pt"))


def test_precisions_replace_those_of_every_target():
    targets = ["ort-cpu", {"runtime": "ort", "precision": "fp16"}, "torch-cpu"]
    data = {"models": ["resnet18"], "targets": targets, "exclude": [{"target": "torch-cpu"}]}
    matrix = load_matrix(data, precisions=["FP32", "int8"])
    measured = [t.label for t in matrix.targets if not matrix.why_skipped("resnet18", 1, t)]
    assert (len(matrix.targets), measured) == (4, ["ort-cpu", "ort-cpu-int8"])


@pytest.mark.parametrize(
    ("typed", "share"), [("2%", 0.02), ("2.5 %", 0.025), (0.1, 0.1), (5, None)]
)
def test_close_enough_is_a_percentage(typed, share):
    data = {"models": ["resnet18"], "close_enough": typed}
    if share:
        assert load_matrix(data).settings.close_enough == share
    else:
        with pytest.raises(BadInputError, match="such as 5%"):
            load_matrix(data)
