"""Disks and caches that fail: nothing measured is lost, and nothing half-written is trusted."""

import errno
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from scripted import echo_model, scripted, steps
from support import HARNESS, eventually, is_gone, onnx_model, run_matrix, write_matrix

import harness
from harness.results.journal import Journal
from harness.system.cache import Cache


def writes(text, made=None):
    def build(folder):
        (folder / "file").write_text(text)
        if made is not None:
            made.append(text)

    return build


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "file").write_text("wrong"),
        lambda entry: (entry / "file").unlink(),
        lambda entry: (entry / "manifest.json").write_text("{"),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    damage(Cache(root=tmp_path).entry("kind", 1, writes("right")))
    assert (Cache(root=tmp_path).entry("kind", 1, writes("again")) / "file").read_text() == "again"


def test_commands_that_share_a_cache_build_an_entry_once(tmp_path):
    made = []
    with ThreadPoolExecutor(6) as pool:
        entries = set(
            pool.map(
                lambda n: Cache(root=tmp_path).entry("kind", 1, writes(str(n), made)), range(6)
            )
        )
    assert [(entry / "file").read_text() for entry in entries] == made


@pytest.fixture
def read_only(monkeypatch):
    """Root may write anywhere, so the refusal that others get from the system is raised here."""

    def make(folder):
        real = tempfile.TemporaryFile

        def refuse(dir=None, **keys):
            if dir and Path(dir).is_relative_to(folder):
                raise PermissionError(errno.EROFS, "Read-only file system")
            return real(dir=dir, **keys)

        def refuse_mkdir(path, *arguments, **keys):
            if path.is_relative_to(folder) and not path.exists():
                raise PermissionError(errno.EROFS, "Read-only file system")
            real_mkdir(path, *arguments, **keys)

        real_mkdir = Path.mkdir
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
        monkeypatch.setattr(Path, "mkdir", refuse_mkdir)

    return make


def test_a_read_only_cache_still_serves_and_is_not_written(tmp_path, read_only):
    old = Cache(root=tmp_path).entry("kind", 1, writes("old"))
    read_only(tmp_path)
    cache = Cache(root=tmp_path)
    assert cache.entry("kind", 1, writes("unused")) == old
    new = cache.entry("kind", 2, writes("new"))
    assert ((new / "file").read_text(), new.is_relative_to(tmp_path)) == ("new", False)


def test_a_read_only_results_folder_is_refused_before_measuring(tmp_path, read_only):
    model, target = echo_model(tmp_path), scripted(tmp_path, "a")
    read_only(tmp_path)
    with pytest.raises(harness.BadInputError, match="Read-only file system"):
        harness.measure_model(model, tmp_path / "new/out", targets=[target])
    assert not steps(tmp_path)


def test_a_full_disk_stops_the_run_and_the_journal_is_saved_elsewhere(tmp_path, monkeypatch):
    out, append = tmp_path / "out", Journal.append

    def until_full(journal, *records):
        if len(steps(tmp_path, "load")) == 2 and not list(tmp_path.glob("harness-results-*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        append(journal, *records)

    monkeypatch.setattr(Journal, "append", until_full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match="No space left on device; the journal so far is in"):
        harness.measure_model(echo_model(tmp_path), out, targets=[scripted(tmp_path, "a")])
    [rescued] = tmp_path.glob("harness-results-*")
    assert [len(harness.load(folder).cells[0].trials) for folder in (out, rescued)] == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.slow
def test_kill_9_during_an_export_leaves_nothing_that_is_trusted(tmp_path):
    text = "m (float[batch,2000000] x) => (float[batch,2000000] y) { y = Identity(x) }"
    keys = {"models": [onnx_model(tmp_path / "m.onnx", text)], "targets": [scripted(tmp_path, "a")]}
    cache = {"HARNESS_CACHE": str(tmp_path / "cache")}
    command = [*HARNESS, "run", write_matrix(tmp_path, **keys), "--out", tmp_path / "killed"]
    with subprocess.Popen(command, env={**os.environ, **cache}) as process:
        [partial] = eventually(lambda: list(tmp_path.glob("cache/inputs/*.partial")))
        children = eventually(psutil.Process(process.pid).children)
        process.kill()
    eventually(lambda: all(is_gone(child.pid) for child in children))
    (partial / "answer.json").write_text("half")
    assert run_matrix(tmp_path, env=cache, **keys).cell("a")["error"] == 0
    assert not partial.exists()


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
def test_a_model_that_needs_more_memory_than_there_is_costs_one_cell(tmp_path, target):
    text = "m (float[batch,1] x) => (float[batch,n] y) { y = Expand(x, to) }"
    model = onnx_model(tmp_path / "m.onnx", text, to=np.int64([1, 2**24]))
    done = run_matrix(tmp_path, models=[model], targets=[target], batch_sizes=[2**16])
    assert (done.statuses, done.code) == ({target: "out_of_memory"}, 1)
