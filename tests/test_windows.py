"""Windows, with the real DirectML wheel. Elsewhere, test_software_gpus.py runs this under Wine."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from jobs import job_data
from scripted import echo_model, scripted, steps
from support import eventually, is_gone, run_matrix, tiny_onnx

from harness.protocol.failures import CellError
from harness.protocol.job import Model
from harness.system.processes.process import OWN_PYTHON, Launcher, Process

AWKWARD = "mes modèles à 模型"
# A worker in a few lines: it starts a child, says who they are, and then counts without end.
COUNTER = """
import json, os, pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
with pathlib.Path(sys.argv[1], "count").open("wb", buffering=0) as count:
    print(json.dumps({"event": "started", "pid": os.getpid()}))
    print(json.dumps({"event": "ready", "pids": [os.getpid(), child.pid]}), flush=True)
    while True:
        count.write(b".")
        time.sleep(0.001)
"""


def python(code):
    return Launcher((sys.executable, "-S", "-c", code))


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / AWKWARD
    (folder / "temp").mkdir(parents=True)
    return run_matrix(
        folder,
        env={"TMPDIR": str(folder / "temp"), "HARNESS_CACHE": str(folder / "cache")},
        models=[tiny_onnx(folder, "réseau 1.onnx").name],
        targets=["ort-cpu", {"runtime": "ort", "name": "twin"}, "ort-directml"],
        batch_sizes=[2],
    )


class TestOnWindows:
    __test__ = sys.platform == "win32"

    def test_measures_an_onnx_file_in_a_folder_with_spaces_and_accents(self, whole_run):
        assert whole_run.code == 0, whole_run.stderr
        for target in ("ort-cpu", "twin"):
            cell = whole_run.cell(target, model="réseau 1")
            [trial] = cell["trials"]
            assert cell["status"] == "ok"
            assert cell["error"] < 1e-6
            assert cell["mean_ms"] == pytest.approx(sum(trial["samples_ns"][-2:]) / 2e6)
            assert 1e7 < trial["rss_bytes"]["baseline"] <= trial["rss_bytes"]["peak"] < 2e9
        assert "réseau 1" in (whole_run.out / "grid.md").read_text(encoding="utf-8")
        assert "Windows" in whole_run.results["machines"][0]["os"]

    def test_leaves_no_process_or_job_folder_behind(self, whole_run):
        pids = [trial["pid"] for cell in whole_run.cells for trial in cell["trials"]]
        assert len(set(pids)) >= 2
        assert all(is_gone(pid) or "python" not in psutil.Process(pid).name() for pid in pids)
        assert not list((whole_run.out.parent / "temp").glob("harness*"))

    def test_directml_is_a_gpu_or_unavailable(self, whole_run):
        cells = [cell for cell in whole_run.cells if cell["target"].startswith("ort-directml")]
        assert cells
        for cell in cells:
            if has_gpu():
                assert cell["actual"]["device"].startswith("directml:")
            else:
                assert (cell["status"], cell["mean_ms"]) == ("unavailable", None)
                assert "no GPU for DmlExecutionProvider" in cell["reason"]

    def test_directml_never_falls_back_to_the_cpu(self, tmp_path):
        """Left to itself, ONNX Runtime gives a working CPU session for an absent adapter."""
        job = job_data("ort", "directml", index=30, model=Model(str(tiny_onnx(tmp_path))))
        with Process(OWN_PYTHON, job, 300) as process, pytest.raises(CellError) as caught:
            process.wait_for("ready")
        assert caught.value.phase == "load"
        assert "dml" in caught.value.reason.lower()

    def test_cells_take_turns_and_outlive_a_crash_and_a_hang(self, tmp_path):
        faults = {"a": None, "b": None, "crashes": "crash", "hangs": "hang"}
        targets = [scripted(tmp_path, name, fault=fault) for name, fault in faults.items()]
        done = run_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets, timeout=10)
        assert done.statuses == {"a": "ok", "b": "ok", "crashes": "crashed", "hangs": "timeout"}
        assert done.code == 1
        turns = [turn["name"] for turn in steps(tmp_path, "turn") if turn["name"] in ("a", "b")]
        assert [sorted(turns[:2]), sorted(turns[2:])] == [["a", "b"], ["a", "b"]]
        assert is_gone(next(s["pid"] for s in steps(tmp_path, "load") if s["name"] == "hangs"))

    def test_names_an_access_violation(self):
        launcher = python("import faulthandler; faulthandler._read_null()")
        with Process(launcher, {}, 300) as process, pytest.raises(CellError) as caught:
            process.wait_for("ready")
        assert caught.value.status == "crashed"
        assert "an access violation" in caught.value.reason

    def test_a_suspended_worker_stands_still_and_dies_with_its_child(self):
        with Process(python(COUNTER), {}, 300) as process:
            pids = process.wait_for("ready")["pids"]

            def count():
                return len((process.folder / "count").read_bytes())

            process.suspend()
            stopped_at = count()
            time.sleep(0.3)
            assert count() <= stopped_at + 1  # a write may have been under way
            process.resume()
            eventually(lambda: count() > stopped_at + 10)
            process.suspend()
        eventually(lambda: all(map(is_gone, pids)), 30)
        assert not process.folder.exists()

    def test_workers_die_when_the_orchestrator_is_killed(self, tmp_path):
        orchestrator = f"""
import json, os, sys, time
from harness.system.processes.process import Launcher
from harness.system.processes.process import Process
process = Process(Launcher({python(COUNTER).command!r}), {{}}, 300)
pids = process.wait_for("ready")["pids"]
process.suspend()
print(json.dumps([os.getpid(), *pids]), flush=True)
time.sleep(600)
"""
        with subprocess.Popen(
            [sys.executable, "-c", orchestrator],
            stdout=subprocess.PIPE,
            env={**os.environ, "TMPDIR": str(tmp_path)},
        ) as started:
            own, *workers = json.loads(started.stdout.readline())
            alive = not any(map(is_gone, workers))
            psutil.Process(own).kill()
        assert alive
        eventually(lambda: all(map(is_gone, workers)), 30)


def has_gpu():
    from harness.runtimes.ort.gpus import directx_adapters

    return bool(directx_adapters())
