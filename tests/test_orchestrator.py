"""The orchestrator, driven through the real command by scripted workers."""

import sys

import pytest
from scripted import echo_model, scripted, steps
from support import is_gone, run_matrix

import harness
from harness.engine import rounds as turns

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(folder, *flags, targets, **keys):
    return run_matrix(folder, *flags, models=[echo_model(folder)], targets=targets, **keys)


def codes(cell):
    return [warning["code"] for warning in cell["warnings"]]


def test_the_figure_is_the_mean_over_trials_of_the_last_runs(tmp_path):
    targets = [
        scripted(tmp_path, "quick", ms=[[90, 50, 2, 4], [90, 50, 3, 3.2], [90, 50, 3, 2.8]]),
        scripted(tmp_path, "slow", ms=[12, 12.1, 11.9]),
    ]
    done = run(tmp_path, targets=targets, runs=4, average_last=2, trials=3)
    quick, slow = done.cells
    assert (quick["mean_ms"], slow["mean_ms"]) == (pytest.approx(3), pytest.approx(12))
    assert (quick["rank"], slow["rank"], done.code) == (1, 2, 0)
    assert quick["trials"][0]["samples_ns"] == [90_000_000, 50_000_000, 2_000_000, 4_000_000]
    pids = [trial["pid"] for cell in done.cells for trial in cell["trials"]]
    assert len(set(pids)) == 6
    assert all(map(is_gone, pids))
    assert f"{quick['adjusted_ms']:.2f} (" in done.stdout
    assert "round 3 of 3" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    written = {"journal.jsonl", "matrix.yaml", "results.json", "grid.md", "grid.csv", "report.html"}
    assert {file.name for file in done.out.iterdir()} == written


FAULTS = {
    "crash": ({"fault": "crash", "at": "prepare"}, "crashed", "prepare"),
    "hang": ({"fault": "hang"}, "timeout", "execute"),
    "error": ({"fault": "error", "at": "load"}, "failed", "load"),
    "oom": ({"fault": "oom", "at": "first_run"}, "out_of_memory", "first_run"),
    "quits": ({"fault": "exit"}, "crashed", "execute"),
    "later": ({"fault": "crash", "trials": [1]}, "crashed", "execute"),
    "fallback": ({"actual": {"device": "cuda:0"}}, "unavailable", None),
    "lowered": ({"actual": {"precision": "bf16"}}, "unavailable", None),
}
HARMLESS = {
    "healthy": {},
    "noise": {"fault": "noise"},
    "flood": {"fault": "flood", "at": "load", "trials": [0]},
    "orphan": {"fault": "orphan", "at": "load"},
    "dies_after": {"fault": "crash", "at": "after"},
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    scripts = {name: fault[0] for name, fault in FAULTS.items()} | HARMLESS
    scripts["error"]["reason"] = f"cannot open {folder}/secret/x.bin at /encoder/layer.0/Add"
    scripts["wrong"] = {"wrong": True, "ms": 0.1}
    targets = [scripted(folder, name, **script) for name, script in scripts.items()]
    return run(folder, targets=targets, trials=2, timeout=5)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_costs_its_own_cell_and_names_its_phase(faulty, name):
    cell = faulty.cell(name)
    assert (cell["status"], cell["phase"], cell["mean_ms"]) == (*FAULTS[name][1:], None)
    assert faulty.code == 1


@pytest.mark.parametrize("name", HARMLESS)
def test_the_others_are_measured(faulty, name):
    cell = faulty.cell(name)
    assert (cell["status"], cell["mean_ms"], len(cell["trials"])) == ("ok", 1, 2)


def test_a_wrong_output_keeps_its_time_and_gets_no_rank(faulty):
    cell = faulty.cell("wrong")
    assert (cell["status"], cell["mean_ms"], cell["rank"]) == ("mismatch", 0.1, None)
    assert faulty.cell("healthy")["rank"] == 1


def test_logs_are_kept_and_bounded(faulty):
    assert "last words" in (faulty.out / faulty.cell("crash")["log"]).read_text()
    flood = (faulty.out / faulty.cell("flood")["trials"][0]["log"]).read_bytes()
    assert len(flood) < 300_000
    assert b"bytes left out" in flood


def test_no_process_is_left(faulty):
    noted = steps(faulty.out.parent)
    children = [step["child"] for step in noted if "child" in step]
    assert len(children) == 4
    assert all(map(is_gone, {*children, *(step["pid"] for step in noted)}))


def test_shared_files_hold_no_absolute_path(faulty):
    assert faulty.cell("error")["reason"].endswith("x.bin at /encoder/layer.0/Add")
    for file in faulty.out.rglob("*.*"):
        assert str(faulty.out.parent) not in file.read_text(encoding="utf-8"), file.name


@linux_only
def test_cells_take_turns_in_shuffled_order_while_the_others_are_suspended(tmp_path):
    targets = [scripted(tmp_path, name, ms=ms) for name, ms in (("a", 1), ("b", 60), ("long", 900))]
    done = run(tmp_path, targets=targets, runs=21, env={"OMP_NUM_THREADS": "1"})
    taken = steps(tmp_path, "turn")
    orders = [tuple(turn["name"] for turn in taken[at : at + 3]) for at in range(0, 60, 3)]
    assert all(sorted(order) == ["a", "b", "long"] for order in orders)
    assert len(set(orders)) > 1
    assert not any(turn["running"] or turn["env"] for turn in taken)
    assert {turn["command"][1] for turn in taken} == {"1"}
    warmed = [turn["name"] for turn in taken if turn["command"][2] != "0"]
    assert [warmed.count(name) for name in ("a", "b", "long")] == [20, 2, 0]
    assert "b" in warmed[-2:]  # before the runs that count
    assert len({cell["trials"][0]["block"] for cell in done.cells}) == 1


def order_of(folder):
    """Who was started or ran, with repeats folded."""
    names = [step["name"] for step in steps(folder) if step["step"] in ("load", "turn")]
    return [name for at, name in enumerate(names) if names[at - 1 : at] != [name]]


def test_solo_runs_one_process_at_a_time(tmp_path):
    targets = [scripted(tmp_path, name) for name in "ab"]
    done = run(tmp_path, targets=targets, schedule="solo", trials=2, runs=1001)
    assert order_of(tmp_path) == ["a", "b", "a", "b"]
    assert sum(int(turn["command"][1]) for turn in steps(tmp_path, "turn")) == 4 * 1000
    assert done.cells[0]["trials"][0]["block"] is None


def test_accelerators_and_closed_loops_run_alone(tmp_path):
    gpus = {"cuda": [{"index": n, "name": name} for n, name in enumerate(["Big", "Big", "Small"])]}
    targets = [
        scripted(tmp_path, "gpu", {"device": "cuda"}, devices=gpus),
        scripted(tmp_path, "absent", {"device": "cuda:3"}, devices=gpus),
        scripted(tmp_path, "broken", {"device": "cuda"}, devices={"cuda": "crash"}),
        scripted(tmp_path, "load", {"concurrency": 2}, ms=4),
        scripted(tmp_path, "cpu"),
    ]
    done = run(tmp_path, targets=targets, batch_sizes=[3], duration=7)
    assert done.statuses == {
        "gpu:0": "ok", "gpu:2": "ok", "absent": "unavailable", "broken": "unavailable",
        "load": "ok", "cpu": "ok",
    }  # fmt: skip
    assert "Small" in done.stdout
    assert order_of(tmp_path) == ["cpu", "gpu", "load"]
    first = {turn["name"]: turn["command"] for turn in reversed(steps(tmp_path, "turn"))}
    assert first["gpu"] == ["run", "1", "500000000"]
    assert first["load"][:2] == ["run", "7000000000"]
    assert done.cell("load")["items_per_s"] == pytest.approx(2 * 3 / 0.004)
    assert done.code == 0
    assert run(tmp_path, "--strict", targets=[targets[1], targets[4]]).code == 1


def test_memory_decides_how_many_are_resident(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "available_memory", lambda: 1000)
    targets = [scripted(tmp_path, name) for name in "ab"]
    harness.measure_model(echo_model(tmp_path), tmp_path / "out", targets=targets, trials=1)
    assert order_of(tmp_path) == ["a", "b"]


def test_out_of_memory_in_a_group_is_tried_again_alone(tmp_path):
    targets = [scripted(tmp_path, "a"), scripted(tmp_path, "big", fault="oom", trials=[0])]
    big = run(tmp_path, targets=targets, trials=2).cell("big")
    assert (big["status"], [trial["block"] for trial in big["trials"]]) == ("ok", [None, None])


@pytest.mark.parametrize(
    ("rival", "budget", "enough"),
    [
        ([14, 14.1, 13.9], 60, lambda trials: trials == 3),
        ([9.7, 11.6, 10.9], 600, lambda trials: trials > 3),
        ([9.7, 11.6, 10.9], 0, lambda trials: trials == 3),
    ],
    ids=["decided", "undecided", "no budget"],
)
def test_auto_adds_rounds_only_until_the_recommendation_is_settled(tmp_path, rival, budget, enough):
    targets = [scripted(tmp_path, "a", ms=10), scripted(tmp_path, "b", ms=rival)]
    done = run(tmp_path, targets=targets, trials="auto", budget=budget)
    [found] = done.results["recommendations"]
    assert enough(len(done.cell("a")["trials"]))
    assert (found["target"], found["settled"]) == ("a", bool(budget))


def test_what_a_worker_reports_becomes_warnings(tmp_path):
    targets = [
        scripted(tmp_path, "leaks", growth=20_000_000),
        scripted(tmp_path, "emulates", {"precision": "tf32"}, actual={"precision": "fp32"}),
        scripted(tmp_path, "partial", {"device": "cuda"}, actual={"cpu_operators": {"Det": 2}}),
    ]
    done = run(tmp_path, targets=targets, runs=20, average_last=10)
    assert "memory_growth" in codes(done.cell("leaks"))
    assert "emulated_precision" in codes(done.cell("emulates"))
    assert "cpu_fallback" in codes(done.cell("partial"))
    assert "memory_growth" not in codes(done.cell("partial"))
