"""Signals, resuming, and two commands at once: nothing measured is lost and no process stays."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scripted import echo_model, scripted, steps
from support import HARNESS, Done, eventually, harness, is_gone, onnx_model, write_matrix

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")


@pytest.fixture(autouse=True)
def own_lock(tmp_path, monkeypatch):
    """A command that a failing test leaves behind must not make the next test wait."""
    monkeypatch.setenv("HARNESS_LOCK", str(tmp_path / "machine.lock"))


def start(matrix, out, **options):
    command = [*HARNESS, "run", str(matrix), "--out", str(out)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, process_group=0, **pipes, **options)


def ended(process, out):
    stdout, stderr = process.communicate(timeout=300)
    assert "Traceback" not in stderr
    return Done(process.returncode, stdout, stderr, out)


def two_cells(folder, **script):
    targets = [scripted(folder, "a", ms=2), scripted(folder, "b", ms=8, **script)]
    return write_matrix(folder, models=[echo_model(folder)], targets=targets, trials=3)


def resume(matrix, out):
    done = harness("run", matrix, "--out", out, "--resume")
    done.out = out
    return done


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_worker_and_resume_finishes_the_run(tmp_path, name):
    matrix, out = two_cells(tmp_path, fault="hang", trials=[1]), tmp_path / "out"
    process = start(matrix, out)
    # By its third turn b is in its second trial, hanging, with a suspended beside it.
    eventually(lambda: sum(turn["name"] == "b" for turn in steps(tmp_path, "turn")) == 3)
    process.send_signal(getattr(signal, name))
    done = ended(process, out)
    eventually(lambda: all(is_gone(step["pid"]) for step in steps(tmp_path)))
    if name != "SIGKILL":
        assert done.code == 130
        assert [cell["mean_ms"] for cell in done.cells] == [2, 8]
        assert "2.00" in done.stdout
        assert "--resume" in done.stderr

    kept = (out / "journal.jsonl").read_bytes()
    with (out / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"type": "trial", "machi')
    finished = resume(matrix, out)
    assert finished.code == 0
    assert [[t["round"] for t in cell["trials"]] for cell in finished.cells] == [[0, 1, 2]] * 2
    assert (out / "journal.jsonl").read_bytes().startswith(kept)
    assert len(steps(tmp_path, "load")) == 2 * (2 + 2)


@pytest.mark.slow
def test_resume_measures_nothing_twice_and_refuses_what_changed(tmp_path):
    matrix, out = two_cells(tmp_path), tmp_path / "out"
    assert resume(matrix, out).code == 0
    kept, text = (out / "journal.jsonl").read_bytes(), matrix.read_text()
    assert resume(matrix, out).code == 0
    assert len(steps(tmp_path, "load")) == 6

    def refusal(*flags):
        done = harness("run", matrix, "--out", out, *flags)
        assert done.code == 2
        return done.stderr

    assert "not empty" in refusal()
    assert "the machine changed" in refusal("--resume", "--machine-name", "another")
    matrix.write_text(text.replace("runs: 3", "runs: 4"))
    assert "because the matrix's `runs` and" in refusal("--resume")
    two_cells(tmp_path, version="2.0")
    assert "the runtime version of b changed" in refusal("--resume")
    two_cells(tmp_path)
    onnx_model(tmp_path / "echo.onnx", "m (float[batch,8] x) => (float[batch,8] y) { y = Abs(x) }")
    assert "because the model echo changed" in refusal("--resume")
    assert (out / "journal.jsonl").read_bytes() == kept


@pytest.mark.slow
def test_ctrl_z_neither_spoils_a_figure_nor_causes_a_timeout(tmp_path):
    # The trial that is paused reports a time that must not reach the results.
    targets = [scripted(tmp_path, "a", ms=[999, 5], sleep=0.5)]
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets, timeout=4)
    process = start(matrix, tmp_path / "out")
    worker = psutil.Process(eventually(lambda: steps(tmp_path, "turn"))[0]["pid"])
    process.send_signal(signal.SIGTSTP)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    time.sleep(4.2)
    process.send_signal(signal.SIGCONT)
    [cell] = ended(process, tmp_path / "out").cells
    assert (cell["status"], cell["mean_ms"]) == ("ok", 5)


@pytest.mark.slow
def test_two_commands_never_measure_at_once(tmp_path):
    processes = []
    for name in "ab":
        (tmp_path / name).mkdir()
        targets = [scripted(tmp_path, name, sleep=0.2)]
        matrix = write_matrix(
            tmp_path / name, models=[echo_model(tmp_path / name)], targets=targets, trials=3
        )
        environment = {**os.environ, "HARNESS_CACHE": str(tmp_path / name / "cache")}
        processes.append(start(matrix, tmp_path / name / "out", env=environment))
    assert [ended(process, None).code for process in processes] == [0, 0]
    assert "".join(turn["name"] for turn in steps(tmp_path, "turn")) in (
        "a" * 6 + "b" * 6,
        "b" * 6 + "a" * 6,
    )
