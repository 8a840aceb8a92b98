import json

import numpy as np
import pytest
from journals import Synthetic, rss
from support import harness

from harness.results.changes import changes
from harness.results.records import Check


def run_of(ms=10, machine="m1", trials=3, **fields):
    run = Synthetic(machine, trials=trials)
    run.cell("ort-cpu", ms, **fields)
    return run


def stopped(status):
    run = Synthetic()
    run.stop("ort-cpu", status, "why")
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
        (run_of([100]), 0.35, "inconclusive", False),
        (run_of([5, 20, 80]), 0.35, "inconclusive", False),
        (run_of(10, rss_bytes=rss(200)), 0.35, "regression", True),
        (run_of(5, check=Check(mismatch="wrong")), 0.35, "broken", True),
        (stopped("crashed"), 0.35, "broken", True),
        (stopped("unavailable"), 0.35, "broken", True),
        (stopped("skipped"), 0.35, "unmeasured", False),
    ],
)
def test_only_a_clear_regression_or_a_break_fails(new, drift, verdict, failed):
    found = changes(run_of().results(), new.results(), 0.1, drift)
    assert (found.cells[0].verdict, found.failed) == (verdict, failed)


def test_under_load_it_is_throughput_that_regresses():
    old, new = (run_of(spec={"concurrency": 2}, requests_per_s=rate) for rate in (200, 100))
    [cell] = changes(old.results(), new.results(), 0.1).cells
    assert (cell.verdict, cell.time.ratio) == ("regression", pytest.approx(2))


def test_on_a_drifting_machine_the_gate_is_quiet_and_still_catches_a_doubling():
    rng = np.random.default_rng(0)

    def measured(slowdown=1):
        run, drift = Synthetic(runs=1), rng.normal(0, 0.08)
        for target, factor in (("a-cpu", slowdown), ("b-cpu", 1), ("c-cpu", 1)):
            run.cell(target, (10 * factor * np.exp(drift + rng.normal(0, 0.13, 5))).tolist())
        return run.results()

    runs, slower = [measured() for _ in range(40)], [measured(2) for _ in range(10)]
    alarms = [changes(old, new, 0.1).failed for old in runs[:20] for new in runs[20:]]
    caught = [changes(old, new, 0.1).failed for old in runs for new in slower]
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
