"""The tests' own short cut: a fork must pass for a new process, and must really be taken."""

import json
import os

import forks
import pytest
from support import eventually, harness, is_gone

pytestmark = pytest.mark.usefixtures("forking")
FACTORY = """
import json, os, sys
preloaded = "torch._dynamo" in sys.modules

def net():
    seen = [preloaded, os.environ["HARNESS_MARK"], os.getcwd(), os.getpid()]
    with open("seen.json", "w") as file:
        json.dump(seen, file)
    os.abort()
"""


@pytest.fixture
def forking():
    if not forks.command({}):
        pytest.skip("every process starts afresh here")


def test_an_exporter_is_a_preloaded_process_of_its_own_whose_death_is_seen(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    flags = "--shape", "x=1,4", "--targets", "ort-cpu", "--out", "files"
    done = harness("export", "net.py:net", *flags, cwd=tmp_path, env={"HARNESS_MARK": "mine"})
    assert (done.code, "SIGABRT" in done.stderr) == (1, True)
    preloaded, mark, folder, pid = json.loads((tmp_path / "seen.json").read_bytes())
    assert (preloaded, mark, folder) == (True, "mine", str(tmp_path))
    assert pid != os.getpid()
    eventually(lambda: is_gone(pid))


def test_what_python_reads_as_it_starts_gets_a_new_one(monkeypatch):
    assert forks.command({"LC_ALL": "C"}) is None
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    assert forks.command({}) is None
