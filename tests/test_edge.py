"""LiteRT, ExecuTorch and AOTInductor. test_conformance.py has what every target must do."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, harness, require, run_matrix
from test_conformance import FACTORY

from harness import registry
from harness.system.cache import Cache
from harness.system.environments import own_python
from harness.system.progress import Progress

AOT = {"name": "aot", "runtime": "torch", "options": {"aot": True}}
# Neither delegate has a cumulative sum.
NET = FACTORY.replace("+ bias, features", "+ bias.cumsum(1), features")
MODEL = {
    "name": "net",
    "python": "net.py:Net",
    "inputs": {"image": ["batch", 3, 6, 6], "bias": ["batch", 5]},
}


def python_of(runtime):
    packages = registry.runtime(runtime).packages
    return own_python(packages, Cache(), Progress()).command[0]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    require(shutil.which("g++"), "AOTInductor needs a C++ compiler")
    folder = tmp_path_factory.mktemp("edge")
    (folder / "net.py").write_text(NET)
    normal = np.random.default_rng(0).standard_normal
    np.savez(folder / "data.npz", image=normal((100, 3, 6, 6), "f"), bias=normal((100, 5), "f"))
    edge = ["litert", "executorch"]
    targets = [{"runtime": edge, "precision": ["fp32", "int8"]}, AOT]
    targets += [{"runtime": edge, "concurrency": 2}]
    return run_matrix(folder, models=[MODEL | {"data": "data.npz"}], targets=targets, duration=0.2)


@pytest.mark.extended
@pytest.mark.parametrize("runtime", ["litert", "executorch"])
def test_quality_int8_load_and_the_delegate(grid, runtime):
    exact, lower, loaded = (grid.cell(f"{runtime}-cpu{end}") for end in ("", "-int8", "-c2"))
    assert [cell["status"] for cell in (exact, lower, loaded)] == ["ok"] * 3, grid.stdout
    assert exact["error"] < 1e-5 < lower["error"] < 0.05
    assert (exact["quality"]["score"], exact["quality"]["samples"]) == (1, 80)
    assert lower["quality"]["score"] > 0.8
    assert loaded["items_per_s"] > 0
    assert "cumsum" in " ".join(exact["actual"]["undelegated"]).lower()
    assert "operators outside the delegate" in " ".join(grid.stdout.split())


@pytest.mark.extended
@pytest.mark.parametrize("target", ["litert-cpu-int8", "executorch-cpu", "aot"])
def test_the_script_is_right_whatever_the_inputs_layout(grid, target):
    """ExecuTorch itself gives wrong outputs for a channels-last input, and no error."""
    from harness.commands.deploy import deploy_winners
    from harness.results.summary import load

    results, out = load(grid.out), grid.out / target
    deploy_winners([grid.out], results, [results.cell(target=target)], out, False, Progress())
    code = """
import numpy as np, run
run.main()
infer, inputs = run.load()(), run.read("inputs-0.npz")
plain = infer(inputs)
inputs["image"] = np.ascontiguousarray(inputs["image"].transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
assert not inputs["image"].flags.c_contiguous
assert all(np.array_equal(*pair) for pair in zip(plain, infer(inputs), strict=True))
assert [output.shape for output in plain] == [(1, 5), (1, 8, 6, 6)]
"""
    python = sys.executable if target == "aot" else python_of(target.partition("-")[0])
    done = subprocess.run([python, "-c", code], cwd=out, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-1] == "ms"


@pytest.mark.extended
def test_exported_files_run_as_the_users_own(grid, tmp_path):
    done = harness("export", grid.out.parent / "matrix.yaml", "--out", tmp_path / "files")
    assert done.code == 0, done.stderr
    assert (tmp_path / "files/net-aot-batch1.pt2").exists()
    names = [f"net-{target}-batch1" for target in ("litert-cpu", "litert-cpu-int8")]
    files = [f"files/{name}.tflite" for name in names]
    files += [f"files/net-executorch-cpu{end}-batch1.pte" for end in ("", "-int8")]
    done = run_matrix(tmp_path, models=files, targets=["litert-cpu", "executorch-cpu"])
    ran = [cell for cell in done.cells if cell["status"] != "unsupported"]
    assert [(cell["status"], cell["spec"]["precision"]) for cell in ran] == [
        ("ok", "fp32"),
        ("ok", "int8"),
    ] * 2

    (tmp_path / "cut.pte").write_bytes((tmp_path / files[-1]).read_bytes()[:99])
    (tmp_path / "text.tflite").write_text("not a model")
    refused = run_matrix(tmp_path, models=["cut.pte", "text.tflite"], targets=["litert-cpu"])
    assert refused.code == 2
    assert "cannot read cut.pte" in refused.stderr
    assert "not a TFLite model" in refused.stderr


@pytest.mark.extended
def test_a_failed_build_or_a_missing_compiler_costs_only_its_cells(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    env = {"HARNESS_CACHE": str(tmp_path / "cache"), "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    env |= {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = run_matrix(tmp_path, models=[MODEL], targets=["torch-cpu", "litert-cpu", AOT], env=env)
    assert done.statuses == {"torch-cpu": "ok", "litert-cpu": "failed", "aot": "unavailable"}
    assert "downloading ai-edge-litert" in done.stderr
    assert "network" in done.cell("litert-cpu")["remedy"]
    assert "g++" in done.cell("aot")["remedy"]


def test_nothing_is_downloaded_unless_it_is_named(tmp_path, monkeypatch):
    from harness.build.workers import targets_at_hand

    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    assert not {"litert-cpu", "executorch-cpu"} & {*targets_at_hand()}
    assert "litert-cpu-int8" in harness("run", ROOT / "configs/edge.yaml", "--dry-run").stdout
