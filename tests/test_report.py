"""`harness report`, and machines side by side."""

import json
import subprocess
import sys

import pytest
from journals import Synthetic, example
from support import harness

from harness.quality.records import Check
from harness.report import machines
from harness.results.records import Failure, Stopped
from harness.results.summary import load, summarise

OUTPUTS = {"results.json", "grid.md", "grid.csv", "report.html"}


def machine(name, ms, identity="same", **settings):
    run = Synthetic(name, **settings)
    run.workload(identity=identity)
    run.cell("ort-cpu", ms)
    run.cell("torch-cpu", [3 * time for time in ms] if isinstance(ms, list) else 3 * ms)
    return run


def contests(*runs):
    [model] = machines.side_by_side(summarise(record for run in runs for record in run.records))
    return model


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_ratio_is_between_each_machines_best_valid_target():
    slow, fast = machine("slow", [20, 20.2, 19.8]), machine("fast", [12, 12.1, 11.9])
    fast.cell("openvino-cpu", [8, 8.1, 7.9])
    slow.cell("openvino-cpu", 1, check=Check(mismatch="wrong"))
    model = contests(slow, fast)
    first, second = model.contests[0].table().rows
    assert (first[:2], first[3]) == (["fast", "openvino-cpu"], "fastest")
    assert second[:2] == ["slow", "ort-cpu (1 failed)"]
    assert second[3].startswith("2.50x (2.4")
    assert model.verdict == "fast is fastest, with openvino-cpu (batch 1)"
    assert model.contests[0].by_target().rows == [
        ["fast", "12.0", "36.0"],
        ["slow", "20.0", "60.0"],
    ]


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([10, 10.01, 9.99], [10.05, 10.06, 10.04], "a and b are tied"),
        ([10, 13, 8], [11, 14, 9], "undecided between a and b"),
        ([10], [20], "a leads, but one trial gives no verdict"),
    ],
)
def test_no_winner_is_named_without_proof(a, b, verdict):
    assert contests(machine("a", a), machine("b", b)).verdict == f"{verdict} (batch 1)"


def test_under_load_the_higher_throughput_wins():
    a, b = Synthetic("a"), Synthetic("b")
    a.cell("ort-cpu-c2", [10, 10, 10.0001], spec={"concurrency": 2})
    b.cell("ort-cpu-c2", [5, 5, 5.0001], spec={"concurrency": 2})
    rows = contests(a, b).contests[0].table().rows
    assert [(row[0], row[2][:3], row[3][:5]) for row in rows] == [
        ("b", "400", "faste"),
        ("a", "200", "2.00x"),
    ]


@pytest.mark.parametrize("difference", [{"identity": "other"}, {"mode": "inference_only"}])
def test_different_work_is_not_compared(difference):
    model = contests(machine("a", 10), machine("b", 1, **difference), machine("c", 20))
    assert [[entry.machine for entry in contest.entries] for contest in model.contests] == [
        ["a", "c"],
        ["b"],
    ]
    assert model.verdict == (
        "a is fastest, with ort-cpu (batch 1, variant 1); ort-cpu leads (batch 1, variant 2, on b)"
    )
    assert "not compared" in model.cautions[0]


def test_a_machine_with_no_figure_and_namesakes_are_listed():
    bare = Synthetic("x1")
    bare.machine("x1", name="a")
    bare.stop("ort-cpu", "unavailable", "not installed")
    rows = contests(machine("a", 10), bare).contests[0].table().rows
    assert [(row[0], row[1]) for row in rows] == [
        ("a (a)", "ort-cpu"),
        ("a (x1)", "none: unavailable"),
    ]


def test_a_folder_is_written_again_from_its_journal_with_no_runtime(tmp_path):
    folder = example().write(tmp_path / "run")
    journal = (folder / "journal.jsonl").read_bytes()
    command = [sys.executable, "-X", "importtime", "-m", "harness", "report", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported
    assert not imported & {"torch", "onnx", "onnxruntime", "openvino", "matplotlib.pyplot"}
    assert {path.name for path in folder.iterdir()} == OUTPUTS | {"journal.jsonl"}
    assert (folder / "journal.jsonl").read_bytes() == journal
    assert "net, batch 1: ort-cpu leads" in done.stdout


def test_merging_keeps_machines_apart_and_counts_a_trial_once(tmp_path):
    a, b = machine("a", 10), machine("b", 30)
    b.stop("openvino-cpu", "crashed", "SIGSEGV", log="logs/crash.log")
    folders = [a.write(tmp_path / "a"), b.write(tmp_path / "b"), a.write(tmp_path / "copy")]
    (tmp_path / "b" / "logs").mkdir()
    (tmp_path / "b" / "logs" / "crash.log").write_text("last words")

    done = harness("report", *folders, "--out", tmp_path / "both")
    assert "a is fastest, with ort-cpu" in done.stdout
    assert "3.00x" in done.stdout
    assert harness("report", tmp_path / "both", folders[1], "--out", tmp_path / "again").code == 0
    for name in ("journal.jsonl", *OUTPUTS):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "both" / name).read_bytes()
    results = load(tmp_path / "again")
    assert [len(cell.trials) for cell in results.cells] == [3, 3, 3, 3, 0]
    assert (tmp_path / "again" / results.cells[-1].log).read_text() == "last words"


def test_an_older_copy_does_not_undo_a_resumed_run(tmp_path):
    run = Synthetic()
    key = run.plan("ort-cpu")
    run.records.append(Stopped(**key, failure=Failure(status="failed", reason="lost")))
    before = run.write(tmp_path / "before")
    run.cell("ort-cpu", 10)
    harness("report", run.write(tmp_path / "after"), before, "--out", tmp_path / "out")
    assert load(tmp_path / "out").cell().status == "ok"


def test_a_journal_cannot_lead_outside_its_folder(tmp_path):
    secret = tmp_path / "secret.log"
    secret.write_text("the secret")
    run = machine("a", 10)
    for number, log in enumerate(["../secret.log", str(secret), "logs/../../secret.log", "\0.log"]):
        run.stop(f"ort-{number}", "crashed", "SIGSEGV", log=log)
    folder = run.write(tmp_path / "run")
    before = files(tmp_path)
    assert harness("report", folder, "--out", tmp_path / "out").code == 0
    written = files(tmp_path / "out")
    assert files(tmp_path) == before | written
    assert not any(b"the secret" in content for content in written.values())


def test_bad_input_changes_nothing(tmp_path):
    good = machine("a", 10).write(tmp_path / "good")
    header, *rest = (good / "journal.jsonl").read_text().splitlines(keepends=True)
    newer = json.dumps(json.loads(header) | {"format": 99}) + "\n"
    for name, lines in {"damaged": [header, "{oops\n", *rest], "newer": [newer, *rest]}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "journal.jsonl").write_text("".join(lines))
    (tmp_path / "empty").mkdir()
    before = files(tmp_path)
    for arguments, message in {
        "good empty --out out": "empty holds no results",
        "good damaged --out out": "line 2 is damaged",
        "newer": "the newer format 99",
        "good good": "several folders need --out",
        "good --out newer": "newer: is not empty",
    }.items():
        done = harness("report", *arguments.split(), cwd=tmp_path)
        assert (done.code, message in done.stderr) == (2, True), done.stderr
    assert files(tmp_path) == before
    assert not (tmp_path / "out").exists()
