import json

import numpy as np
import pytest
from journals import Synthetic, rss
from support import harness, onnx_model, tiny_onnx

from harness.quality.records import Check
from harness.results.changes import changes
from harness.results.records import Gate
from harness.stats.comparisons import Series
from harness.stats.stopping import MAX_ROUNDS, MIN_ROUNDS, paired_change


def run_of(ms=10, machine="m1", trials=3, **fields):
    run = Synthetic(machine, trials=trials)
    run.cell("ort-cpu", ms, **fields)
    return run


def stopped(status):
    run = Synthetic()
    run.stop("ort-cpu", status, "why")
    return run


def not_reached():
    run = Synthetic()
    run.plan("ort-cpu")
    return run


@pytest.mark.parametrize(
    ("new", "drift", "verdict", "failed"),
    [
        (run_of(20), 0.35, "regression", True),
        (run_of(14), 0.35, "worse", False),
        (run_of(12), 0.35, "inconclusive", False),
        (run_of(12), 0.05, "regression", True),
        (run_of(10), 0.05, "within", False),
        (run_of(10), 0, "unchanged", False),
        (run_of(5), 0.35, "better", False),
        (run_of([100], trials=1), 0.35, "regression", True),
        (run_of([18], trials=1), 0.35, "inconclusive", False),
        (run_of([10, 10]), 0.35, "broken", True),
        (run_of(check=Check(unchecked="the reference is NaN")), 0.35, "broken", True),
        (not_reached(), 0.35, "broken", True),
        (run_of([5, 20, 80]), 0.35, "inconclusive", False),
        (run_of(10, rss_bytes=rss(200)), 0.35, "regression", True),
        (run_of(5, check=Check(mismatch="wrong")), 0.35, "broken", True),
        (stopped("crashed"), 0.35, "broken", True),
        (stopped("unavailable"), 0.35, "broken", True),
        (stopped("skipped"), 0.35, "unmeasured", False),
    ],
)
def test_only_a_clear_regression_or_a_break_fails(new, drift, verdict, failed):
    found = changes(run_of().results(), new.results(), Gate(fail_above=0.1), drift)
    assert (found.cells[0].verdict, found.failed) == (verdict, failed)


def test_under_load_it_is_throughput_that_regresses():
    old, new = (run_of(spec={"concurrency": 2}, requests_per_s=rate) for rate in (200, 100))
    [cell] = changes(old.results(), new.results(), Gate(fail_above=0.1)).cells
    assert (cell.verdict, cell.time.ratio) == ("regression", pytest.approx(2))


def test_on_a_drifting_machine_the_gate_is_quiet_and_still_catches_a_doubling():
    rng = np.random.default_rng(0)

    def measured(slowdown=1):
        run, drift = Synthetic(runs=1), rng.normal(0, 0.08)
        for target, factor in (("a-cpu", slowdown), ("b-cpu", 1), ("c-cpu", 1)):
            run.cell(target, (10 * factor * np.exp(drift + rng.normal(0, 0.13, 5))).tolist())
        return run.results()

    runs, slower = [measured() for _ in range(40)], [measured(2) for _ in range(10)]
    alarms = [
        changes(old, new, Gate(fail_above=0.1)).failed for old in runs[:20] for new in runs[20:]
    ]
    caught = [changes(old, new, Gate(fail_above=0.1)).failed for old in runs for new in slower]
    assert np.mean(alarms) <= 0.05
    assert np.mean(caught) >= 0.9


def test_the_command_lists_changes_and_their_likely_causes(tmp_path):
    old, new = run_of([10] * 3), run_of([20] * 3, "m2", spec={"version": "2.0"})
    old.cell("torch-cpu", 30)
    new.stop("torch-cpu", "crashed", "SIGSEGV")
    for run in (old, new):
        run.cell("openvino-cpu", 10)
    new.cell("ort-cuda", 1)
    folders = old.write(tmp_path / "old"), new.write(tmp_path / "new")

    done = harness("compare", *folders, "--fail-above", "10%")
    assert done.code == 1
    for expected in (
        "machine: m1 (m1) -> m2 (m2)",
        "ort-cpu version: 1.0 -> 2.0",
        "ort-cpu 1 10.0 20.0 +100% +48% to +170% regression",
        "torch-cpu at batch 1: ok -> crashed (SIGSEGV)",
        "ort-cuda at batch 1: absent -> ok",
        "put both in one matrix",
    ):
        assert expected in " ".join(done.stdout.split())

    done = harness("compare", *folders, "--json")
    verdicts = [cell["verdict"] for cell in json.loads(done.stdout)["cells"]]
    assert (done.code, verdicts) == (0, ["worse", "broken", "inconclusive", "added"])


def test_bad_input_gets_an_example(tmp_path):
    old, new = run_of().write(tmp_path / "old"), run_of(model="other").write(tmp_path / "new")
    done = harness("compare", old, new)
    assert done.code == 2
    assert "no cell in common" in done.stderr
    done = harness("compare", old, old, "--fail-above", "10")
    assert done.code == 2
    assert "such as 10%" in done.stderr


def test_it_passes_only_what_is_shown_to_be_within_the_limit(tmp_path):
    both = run_of()
    both.cell("torch-cpu", 30)
    runs = {"old": run_of(), "both": both, "same": run_of(), "slower": run_of(15.5)}
    folders = {name: run.write(tmp_path / name) for name, run in runs.items()}
    for old, new, drift, words in (
        ("old", "same", "2%", "Passed:"),
        ("old", "slower", "50%", "Inconclusive: net on ort-cpu"),
        ("both", "same", "2%", "Missing: net on torch-cpu"),
    ):
        flags = folders[old], folders[new], "--fail-above", "10%", "--drift", drift
        done, passes = harness("compare", *flags), words == "Passed:"
        assert (done.code, words in done.stdout, "Passed" in done.stdout) == (0, True, passes)
        assert harness("compare", *flags, "--strict").code == (not passes)


def test_fleets_are_matched_by_the_kind_of_machine():
    def fleet(prefix, figures):
        run = Synthetic(prefix)
        for number, (cpu, ms) in enumerate(figures.items()):
            run.machine(f"{prefix}{number}", cpu=cpu)
            run.cell("ort-cpu", ms)
        return run.results()

    found = changes(
        fleet("a", {"big": 4, "small": 40}),
        fleet("b", {"small": 400, "big": 4}),
        Gate(fail_above=0.1),
    )
    assert [(round(cell.time.ratio), cell.verdict) for cell in found.cells] == [
        (1, "inconclusive"), (10, "regression"),
    ]  # fmt: skip


@pytest.mark.parametrize(("true", "least", "most"), [(1.05, 0, 0.05), (1.10, 0.9, 1)])
def test_the_interleaved_gate_over_all_its_looks(true, least, most):
    rng, blocks = np.random.default_rng(0), list(map(str, range(MAX_ROUNDS)))

    def fails():
        old = np.exp(rng.normal(0, 0.15, MAX_ROUNDS))
        new = old * true * np.exp(rng.normal(0, 0.025, MAX_ROUNDS))
        for rounds in range(MIN_ROUNDS, MAX_ROUNDS + 1):
            series = (Series.of(side[:rounds], blocks) for side in (old, new))
            low, high = paired_change(*series, sequential=True, pairs=1).interval
            if low > 1.05 or high <= 1.05:
                break
        return low > 1.05

    assert least <= np.mean([fails() for _ in range(2000)]) <= most


@pytest.mark.slow
def test_two_models_are_interleaved_and_their_outputs_compared(tmp_path):
    w = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    text = """heavy (float[batch,8] x) => (float[batch,4] y) {
        wide = MatMul(x, out)  square = MatMul(wide, big)  nothing = MatMul(square, back)
        h = MatMul(x, w)  t = Tanh(h)  twice = Add(t, t)  y = Add(twice, nothing)
    }"""
    sizes = {"out": (8, 2000), "big": (2000, 2000), "back": (2000, 4)}
    zeros = {name: np.zeros(size, np.float32) for name, size in sizes.items()}
    files = tiny_onnx(tmp_path), onnx_model(tmp_path / "heavy.onnx", text, w=w, **zeros)
    flags = "-t", "ort-cpu", "--fail-above", "5%", "--trials", 2, "--runs", 4

    done = harness("compare", *files, *flags, "--json", "--out", tmp_path / "out")
    found, done.out = json.loads(done.stdout), tmp_path / "out"
    assert (done.code, [cell["verdict"] for cell in found["cells"]]) == (1, ["regression"])
    assert found["outputs"][0]["error"] == pytest.approx(1, rel=1e-3)
    old, new = ([trial["block"] for trial in cell["trials"]] for cell in done.cells)
    assert old == new
    assert all(old)

    done = harness("compare", *reversed(files), *flags, "--markdown", cwd=tmp_path)
    assert done.code == 0  # the outputs differ, which fails nothing
    assert "| ort-cpu | 1 |" in done.stdout
