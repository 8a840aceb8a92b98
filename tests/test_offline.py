"""A run that needs no download opens no network connection, in any of its processes."""

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from support import HARNESS, require, write_matrix


@pytest.fixture
def connections(tmp_path):
    """Runs a command as a user would, and gives the internet addresses that it reached for."""
    require(shutil.which("strace"), "strace is not installed")
    # The runtimes keep quiet in CI, and where our own tests have told them to.
    env = {name: value for name, value in os.environ.items() if not re.search("^CI$|TELEM", name)}

    def watch(*command):
        log = tmp_path / "calls.txt"
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
        subprocess.run([*strace, "-o", log, *command], env=env, cwd=tmp_path, check=True)
        return re.findall(r"sa_family=AF_INET.*", log.read_text(errors="replace"))

    return watch


def test_the_watch_sees_a_connection(connections):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"import socket; socket.create_connection({server.getsockname()})"
        assert connections(sys.executable, "-c", script)


@pytest.mark.slow
def test_exporting_quantising_and_measuring_stay_offline(connections, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef net(): return torch.nn.Linear(24, 16)\n")
    precisions = ["fp32", "int8"] if importlib.util.find_spec("nncf") else ["fp32"]
    matrix = write_matrix(
        tmp_path,
        models=[{"python": "net.py:net", "inputs": {"x": ["batch", 24]}}],
        targets=["torch-cpu", {"runtime": ["ort", "openvino"], "precision": precisions}],
    )
    assert connections(*HARNESS, "run", matrix) == []
