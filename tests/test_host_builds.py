"""Building the C++ and C# hosts: a missing toolchain, and a build that fails or is killed."""

import os
import shutil
import subprocess

import pytest
from support import (
    HARNESS,
    eventually,
    harness,
    is_gone,
    require,
    run_matrix,
    tiny_onnx,
    write_matrix,
)

from harness.build.workers import launchers_for
from harness.matrix.targets import Target
from harness.protocol.failures import CellError
from harness.system import toolchains
from harness.system.cache import Cache
from harness.system.progress import Progress

pytestmark = pytest.mark.extended  # they start real builds

posix_only = pytest.mark.skipif(os.name != "posix", reason="its compiler is a shell script")


def test_a_missing_toolchain_costs_only_its_cells_and_names_the_remedy(tmp_path):
    bare = {"PATH": str(tmp_path), "DOTNET_ROOT": "", "ONNXRUNTIME_ROOT": str(tmp_path)}
    targets = [{"runtime": "ort", "host": ["python", "cpp", "csharp"]}]
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets, env=bare)
    assert done.code == 0
    assert list(done.statuses.values()) == ["ok", "unavailable", "unavailable"]
    assert "onnxruntime-cpp" in done.cell("ort-cpu-cpp")["remedy"]
    assert "dotnet" in done.cell("ort-cpu-csharp")["remedy"].lower()


def with_compiler(tmp_path, monkeypatch, script):
    """A cache of its own, and a compiler that obeys `script` for our sources alone."""
    require(shutil.which("cmake") and shutil.which("c++"), "it needs CMake and a compiler")
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *unity*) {script};; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    return {"runtime": "openvino", "host": "cpp"}


@posix_only
def test_a_failed_build_gives_its_first_error_and_log_and_is_tried_once(tmp_path, monkeypatch):
    spec = with_compiler(tmp_path, monkeypatch, "echo 'a.cpp:1:2: error: no such luck'; exit 1")
    stages, errors, cache = [], [], Cache()
    progress = Progress(lambda line, lasting: stages.append(line))
    for device in ("cpu", "gpu"):
        with pytest.raises(CellError) as stopped:
            launchers_for(Target(**spec, device=device), cache, progress)
        errors.append(stopped.value)
    assert stages == ["building the C++ host for OpenVINO"]
    assert errors[1].status == "failed"
    assert errors[1].reason == "cannot build the C++ host for OpenVINO: no such luck"
    assert "-DRUNTIME=openvino" in errors[1].log
    assert not [entry for entry in (cache.root / "host").iterdir() if entry.is_dir()]


@posix_only
def test_no_compiler_is_unavailable(tmp_path, monkeypatch):
    spec = with_compiler(tmp_path, monkeypatch, ":")
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(CellError) as stopped:
        launchers_for(Target(**spec), Cache(), Progress())
    assert stopped.value.status == "unavailable"
    assert stopped.value.remedy == toolchains.install_command("compiler")


@posix_only
def test_a_killed_build_leaves_no_compiler_and_nothing_to_trust(tmp_path, monkeypatch):
    marker = tmp_path / "compiling"
    script = f"[ -e '{marker}' ] && exit 1; echo $$ > '{marker}'; exec sleep 600"
    spec = with_compiler(tmp_path, monkeypatch, script)
    matrix = write_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=[spec])
    with subprocess.Popen([*HARNESS, "run", matrix, "--out", tmp_path / "out"]) as command:
        compiler = int(eventually(lambda: marker.exists() and marker.read_text()))
        command.kill()
    eventually(lambda: is_gone(compiler))
    assert "unfinished" in harness("cache").stdout
    with pytest.raises(CellError, match="cannot build"):  # so it was built anew
        launchers_for(Target(**spec), Cache(), Progress())
