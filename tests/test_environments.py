"""A target's own environment, and `harness cache`."""

import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock
from support import harness, require, run_matrix, tiny_onnx, wheel

from harness.build.workers import launchers_for
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.results.records import Gpu
from harness.runtimes.ort import wheels
from harness.system.cache import Cache
from harness.system.processes.process import OWN_PYTHON
from harness.system.progress import Progress

OLD = "1.20.1" if sys.version_info < (3, 14) else "1.24.1"
WINDOWS, LINUX, MAC = ("Windows", "AMD64"), ("Linux", "x86_64"), ("Darwin", "arm64")
NVIDIA = Gpu(name="NVIDIA GeForce GTX 1070 Ti", memory_bytes=8 * 2**30)
INTEL, SOFTWARE = Gpu(name="Intel Arc A770"), Gpu(name="Microsoft Basic Display Adapter")


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A package index on disk, with no way out to another, and a cache of its own."""
    for name in ("numpy", "gadget", "onnxruntime_gpu"):
        folder = tmp_path / "index" / name.replace("_", "-")
        file = wheel(folder, name, "origin = 'index'").name
        (folder / "index.html").write_text(f'<a href="{file}">{file}</a>')
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    return (tmp_path / "index").as_uri()


def launch(**keys):
    """The interpreter that a new command would use, and what that command would announce."""
    notices = []
    progress = Progress(lambda line, lasting: notices.append(line))
    launchers = launchers_for(Target(runtime="ort", **keys), Cache(progress), progress)
    return launchers.trial.command[0], notices


def evaluate(python, module, expression):
    code = f"import {module}; print({module}.{expression})"
    return subprocess.check_output([python, "-IB", "-c", code], text=True).strip()


@pytest.mark.extended
def test_two_releases_and_a_users_interpreter_share_a_grid(tmp_path):
    packages = [f"onnxruntime=={OLD}"]
    try:
        python, _ = launch(packages=packages)
    except CellError as error:
        require(False, error.reason)
    targets = [
        {"name": "installed", "runtime": "ort"},
        {"name": "old", "runtime": "ort", "packages": packages},
        {"name": "given", "runtime": "ort", "python": python},
        {"name": "typo", "runtime": "ort", "packages": ["onnxruntime==0.0.99"]},
    ]
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets)

    assert done.statuses == {"installed": "ok", "old": "ok", "given": "ok", "typo": "failed"}
    versions = [done.cell(name)["actual"]["version"] for name in ("installed", "old", "given")]
    assert versions == [*wheels.installed_wheels().values(), OLD, OLD]
    typo = done.cell("typo")
    assert "no version of onnxruntime==0.0.99" in typo["reason"]
    assert "\n" not in typo["reason"]
    assert "pip install" in (done.out / typo["log"]).read_text(encoding="utf-8")


def test_an_environment_is_announced_compiled_isolated_and_built_once(index):
    python, notices = launch(packages=["gadget"], index=index)
    assert notices == ["downloading gadget into its own environment"]
    assert evaluate(python, "gadget", "origin") == "index"
    assert Path(evaluate(python, "gadget", "__cached__")).exists()
    assert evaluate(python, "importlib.util", "find_spec('pydantic')") == "None"
    assert launch(packages=["gadget"], index=index) == (python, [])


def test_a_damaged_environment_is_built_again(index):
    python, _ = launch(packages=["gadget"], index=index)
    Path(evaluate(python, "gadget", "__file__")).unlink()
    _, notices = launch(packages=["gadget"], index=index)
    assert "damaged" in notices[0]
    assert evaluate(python, "gadget", "origin") == "index"


def test_a_local_wheel_is_known_by_its_content(tmp_path, index):
    for build in ("first", "second build"):
        file = wheel(tmp_path, "gadget", f"origin = '{build}'")
        python, _ = launch(packages=[str(file)], index=index)
        assert evaluate(python, "gadget", "origin") == build


def test_no_network_is_told_in_one_line_and_leaves_nothing(index, monkeypatch):
    monkeypatch.delenv("UV_OFFLINE")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as deaf, pytest.raises(CellError) as stopped:
        deaf.bind(("127.0.0.1", 0))
        launch(packages=["gadget"], index=f"http://127.0.0.1:{deaf.getsockname()[1]}/simple")
    failure = stopped.value
    assert (failure.status, failure.phase) == ("failed", "build")
    assert "refused" in failure.reason
    assert "\n" not in failure.reason
    assert harness("cache").stdout.startswith("0 entries")


@pytest.mark.parametrize(
    ("kind", "installed", "system", "gpus", "expected"),
    [
        ("cuda", "directml", WINDOWS, [INTEL, NVIDIA], ["onnxruntime-gpu[cuda,cudnn]<=1.24.4"]),
        ("cuda", "directml", WINDOWS, [INTEL], []),
        ("cuda", "gpu", LINUX, [NVIDIA], []),
        ("cuda", "webgpu", ("Linux", "aarch64"), [NVIDIA], ["onnxruntime-gpu[cuda,cudnn]<=1.24.4"]),
        ("cuda", "webgpu", MAC, [NVIDIA], []),
        ("directml", "gpu", WINDOWS, [INTEL], ["onnxruntime-directml<=1.24.4"]),
        ("directml", "gpu", WINDOWS, [SOFTWARE], []),
        ("directml", "gpu", LINUX, [NVIDIA], []),
        ("directml", "directml", WINDOWS, [INTEL], []),
    ],
)
def test_another_wheel_is_fetched_only_for_present_hardware(
    kind, installed, system, gpus, expected
):
    own = {f"onnxruntime-{installed}": "1.24.4"}
    found = wheels.missing_wheel(kind, own, system, lambda: gpus, lambda: NVIDIA in gpus)
    assert found == expected


def test_cuda_beside_directml_gets_its_own_environment_with_no_setting(index, monkeypatch):
    monkeypatch.setenv("UV_INDEX", index)
    monkeypatch.setattr(wheels, "installed_wheels", lambda: {"onnxruntime-directml": "1.24.4"})
    monkeypatch.setattr("harness.system.hardware.gpus.has_nvidia", lambda: True)
    monkeypatch.setattr(wheels.platform, "system", lambda: "Windows")
    monkeypatch.setattr(wheels.platform, "machine", lambda: "AMD64")
    python, [notice] = launch(device="cuda")
    assert "downloading onnxruntime-gpu" in notice
    assert evaluate(python, "onnxruntime_gpu", "origin") == "index"
    assert launch(device="directml") == (OWN_PYTHON.command[0], [])


def test_two_wheels_in_one_environment_are_recognised(tmp_path, monkeypatch):
    assert wheels.conflict() is None
    [ours] = wheels.installed_wheels()
    zipfile.ZipFile(wheel(tmp_path, "onnxruntime_qnn")).extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    uninstall, _, install = wheels.conflict().partition("; ")[2].partition(", then ")
    assert set(uninstall.split()[3:]) == {ours, "onnxruntime-qnn"}
    assert install.startswith("pip install onnxruntime-")


def test_cache_lists_and_clears_only_what_it_stored(index):
    root = Path(os.environ["HARNESS_CACHE"])
    launch(packages=["gadget"], index=index)
    export = Cache().entry("export", 1, lambda folder: (folder / "a").write_bytes(bytes(2_000_000)))
    theirs = root / "photos" / ("0" * 24) / "cat.jpg"
    theirs.parent.mkdir(parents=True)
    theirs.touch()

    environment, exports, total = harness("cache").stdout.splitlines()
    assert environment.endswith("the environment for gadget")
    assert exports.split() == ["export", "1", "entry", "2.0", "MB"]
    assert total.startswith("2 entries")

    misspelt = harness("cache", "clear", "enviroment")
    assert misspelt.code == 2
    assert "did you mean 'environment'" in misspelt.stderr
    assert harness("cache", "clear", "environment").stdout.startswith("removed 1 entry")
    with FileLock(export.with_suffix(".lock")):
        assert harness("cache", "clear").code == 1
    assert export.exists()
    assert harness("cache", "clear").code == 0
    assert [path for path in root.rglob("*") if path.is_file()] == [theirs]
