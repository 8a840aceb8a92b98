"""A lost terminal, a full disk or another user costs no results, and gives no traceback."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from scripted import echo_model, scripted, steps
from support import HARNESS, Done, eventually, harness, require, run_matrix, write_matrix

from harness.protocol.failures import CellError
from harness.results.records import Failure
from harness.system.cache import Cache
from harness.system.lock import machine_reserved
from harness.system.processes.process import OWN_PYTHON, Process
from harness.system.progress import Progress

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals, mounts and /dev/full")
NOBODY = 65534


@pytest.fixture
def run(tmp_path):
    """The arguments of a run with one scripted cell, and what it will leave."""
    matrix = write_matrix(
        tmp_path, models=[echo_model(tmp_path)], targets=[scripted(tmp_path, "a")]
    )
    return ["run", str(matrix), "--out", str(tmp_path / "out")], Done(0, "", "", tmp_path / "out")


def mounted(options, folder, *arguments, env):
    """Run the command where the folder is a tmpfs with these options."""
    require(not subprocess.run(["unshare", "-rm", "true"]).returncode, "needs mount namespaces")
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o {options} none "$0" && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, folder, *HARNESS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_a_reader_that_has_left_costs_nothing(run):
    arguments, done = run
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*HARNESS, *arguments], stdout=writer, stderr=writer).returncode == 0
    assert done.statuses == {"a": "ok"}


def test_a_full_stdout_is_told_and_costs_no_results(run):
    arguments, done = run
    shell = ["sh", "-c", '"$@" >/dev/full', "-", *HARNESS, *arguments]
    ended = subprocess.run(shell, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.endswith("error: cannot write to stdout: No space left on device\n")
    assert done.statuses == {"a": "ok"}


def test_signals_wait_until_the_results_are_written(run):
    arguments, done = run
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*HARNESS, *arguments], text=True, **pipes) as process:
        next(line for line in process.stderr if "writing the results" in line)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert done.statuses == {"a": "ok"}
    assert (done.out / "report.html").exists()


@pytest.mark.parametrize(
    ("variable", "place"), [("HARNESS_CACHE", "the cache"), ("TMPDIR", "the temporary folder")]
)
@pytest.mark.slow
def test_a_full_disk_is_named_and_resuming_tries_again(run, tmp_path, variable, place):
    arguments, done = run
    arguments += ["--batch-sizes", "100000"]
    env = {"HARNESS_CACHE": str(tmp_path / "cache"), variable: str(tmp_path / "small")}
    assert mounted("size=2m", tmp_path / "small", *arguments, env=env).returncode == 1
    assert done.cell("a")["reason"] == f"the disk of {place} is full"
    assert variable in done.cell("a")["remedy"]
    assert harness(*arguments, "--resume", env=env).code == 0
    assert done.cell("a")["error"] == 0


def test_a_lock_on_a_read_only_disk(run, tmp_path):
    env = {"HARNESS_LOCK": str(tmp_path / "disk" / "harness.lock")}
    assert mounted("ro", tmp_path / "disk", *run[0], env=env).returncode == 0


def test_another_users_lock_and_cache(tmp_path, monkeypatch):
    require(os.geteuid() == 0, "needs root, to be two users")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_LOCK", "harness.lock")
    tmp_path.chmod(0o1777)
    cache = type(tmp_path)("cache")
    Cache(root=cache).entry("inputs", 1, lambda folder: None)
    cache.chmod(0o1777)
    with machine_reserved(Progress()):
        os.chmod("harness.lock", 0o644)  # noqa: PTH101
    os.seteuid(NOBODY)
    try:
        with machine_reserved(Progress()):
            made = Cache(root=cache).entry("inputs", 2, lambda folder: (folder / "x").touch())
    finally:
        os.seteuid(0)
    assert (made / "x").stat().st_uid == NOBODY


def test_clearing_the_cache_waits_for_a_running_command(tmp_path):
    entry = Cache(root=tmp_path).entry("inputs", 1, lambda folder: None)
    env = os.environ | {"HARNESS_CACHE": str(tmp_path)}
    with machine_reserved(Progress()):
        process = subprocess.Popen([*HARNESS, "cache", "clear"], stderr=subprocess.PIPE, env=env)
        assert b"waiting" in process.stderr.readline()
        assert entry.exists()
    process.communicate()
    assert not entry.exists()


@pytest.mark.slow
def test_the_next_run_clears_what_a_killed_one_left(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    env, targets = {"TMPDIR": str(scratch)}, [scripted(tmp_path, "a", fault="hang", trials=[0])]
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets)
    command = [*HARNESS, "run", matrix, "--out", tmp_path / "killed"]
    with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE) as process:
        assert eventually(lambda: steps(tmp_path, "first_run"))
        process.kill()
    assert eventually(lambda: list(scratch.glob("harness-job-*")))
    assert run_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets, env=env).code == 0
    assert not list(scratch.glob("harness-*"))


def test_too_little_memory_for_a_thread_costs_only_the_cell():
    earlier = threading.stack_size(2**46)
    try:
        with pytest.raises(CellError, match="too little memory to start a thread") as raised:
            Process(OWN_PYTHON, {}, 10)
    finally:
        threading.stack_size(earlier)
    assert not Failure.of(raised.value).is_final
