"""No figure comes from one model under another's name."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from journals import MB, Synthetic
from scripted import echo_model, scripted
from support import harness, run_matrix, run_script, tiny_onnx, wheel, write_matrix

from harness.build.exporter import Exporter
from harness.build.models import describe_model
from harness.build.prepare import prepare_column
from harness.engine.plan import plan_columns
from harness.engine.probe import Survey, unprobed
from harness.matrix.reading import load_matrix
from harness.matrix.saving import as_yaml
from harness.results.summary import summarise
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.progress import Progress

FACTORY = """
import json, pathlib, torch
from safetensors.torch import load_file

def build():
    here = pathlib.Path(__file__).parent
    for secret in (here / ".token", here.parent / "token"):
        secret.read_text()
    (here / "log.txt").write_text("built")
    load_file(here / "extra.safetensors")
    with open("config.json") as file:
        return torch.nn.Sequential(*[torch.nn.ReLU()] * json.load(file)["depth"])
"""


def edit_and_undo(path):
    before, status = path.read_bytes(), path.stat()
    path.write_bytes(before[::-1])
    path.write_bytes(before)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no time of the last change")
@pytest.mark.parametrize("changed", ["tiny.onnx", "rows.npy"])
def test_nothing_is_cached_from_a_file_that_changed_after_it_was_read(tmp_path, changed):
    np.save(tmp_path / "rows.npy", np.ones((2, 8), np.float32))
    model = {
        "onnx": str(tiny_onnx(tmp_path)),
        "inputs": {"x": {"file": str(tmp_path / "rows.npy")}},
    }
    matrix = load_matrix({"models": [model], "targets": ["ort-cpu"]})
    exporter = Exporter(Cache(root=tmp_path / "cache"), Progress(), 60)
    described = describe_model(matrix, matrix.models[0], exporter)
    edit_and_undo(tmp_path / changed)
    survey = Survey(describe_machine(), [unprobed(matrix.targets[0])])
    [column] = plan_columns(matrix, {described.label: described}, survey)
    [error] = prepare_column(exporter, matrix.settings, described, column.cells)[1].values()
    assert str(error) == f"{changed} changed during the run"
    assert not list(tmp_path.glob("cache/*/*/manifest.json"))


def test_trials_of_a_replaced_file_are_not_pooled_and_resuming_goes_on(tmp_path):
    model = echo_model(tmp_path)
    target = scripted(tmp_path, "a", fault="touch", file=model, trials=[1])
    done = run_matrix(tmp_path, models=[model], targets=[target], trials=3)
    assert (done.code, done.cell("a")["mean_ms"]) == (1, None)
    assert done.cell("a")["reason"] == "echo.onnx changed during the run"
    assert harness("run", tmp_path / "matrix.yaml", "--out", done.out, "--resume").code == 0
    assert len(done.cell("a")["trials"]) == 3


@pytest.mark.slow
def test_what_a_factory_reads_is_part_of_it_and_its_secrets_are_not(tmp_path):
    import torch
    from safetensors.torch import save_file

    (home := tmp_path / "project").mkdir()
    for file in (home / ".token", tmp_path / "token", home / "unread.txt", home / "listed.txt"):
        file.write_text("text")
    save_file({"w": torch.ones(1)}, home / "extra.safetensors")
    (home / "config.json").write_text('{"depth": 1}')
    (home / "net.py").write_text(FACTORY)
    model = {"python": "net.py:build", "inputs": {"x": [1, 4]}, "files": "listed.txt"}
    matrix = write_matrix(home, models=[model], targets=["torch-cpu"])
    run = "run", matrix, "--out", tmp_path / "out"
    assert harness(*run, cwd=home).code == 0

    picked = harness("pick", tmp_path / "out", "--out", tmp_path / "a", cwd=home)
    assert (picked.code, "unchecked, since its factory opens a file" in picked.stderr) == (0, True)
    carried = {file.name for file in (tmp_path / "a" / "model").iterdir()}
    assert carried == {"net.py", "config.json", "extra.safetensors", "listed.txt"}
    for secret in (tmp_path / "a/model/.token", tmp_path / "a/token"):
        secret.write_text("the deployment's own")
    assert run_script(tmp_path / "a")[0] == "ms"

    (home / "config.json").write_text('{"depth": 40}')  # the answers stay the same
    assert "the model build changed" in harness(*run, "--resume", cwd=home).stderr
    picked = harness("pick", tmp_path / "out", "--out", tmp_path / "b", cwd=home)
    assert "has changed since it was measured" in picked.stderr


def test_namesakes_at_other_batch_sizes_are_not_merged():
    runs = Synthetic(), Synthetic(), Synthetic()
    for run, size, identity in zip(runs, (1, 8, 4), "aba", strict=True):
        run.workload(batch_size=size, identity=identity)
        run.cell("ort-cpu", 10, batch_size=size)
    cells = summarise(record for run in runs for record in run.records).cells
    assert [(c.model, c.batch_size) for c in cells] == [("net", 1), ("net", 4), ("net (2)", 8)]


@pytest.mark.parametrize(
    ("machine", "version", "kept"),
    [({}, "1.0", 1), ({"memory_bytes": 8000 * MB}, "1.0", 2), ({}, "2.0", 2)],
)
def test_only_a_true_twin_takes_a_cell_over(machine, version, kept):
    run = Synthetic()
    run.cell("ort-cpu", 10)
    run.machine("m2", **machine)
    run.plan("ort-cpu", version=version)
    assert len(run.results().cells) == kept


def test_a_machine_that_was_resized_is_another_machine():
    small, large = Synthetic(), Synthetic()
    large.machine("m1", memory_bytes=64_000 * MB)
    small.cell("ort-cpu", 40)
    large.cell("ort-cpu", 10)
    results = summarise([*small.records, *large.records])
    found = [(results.machine_of(c).memory_bytes // MB, round(c.mean_ms)) for c in results.cells]
    assert found == [(16_000, 40), (64_000, 10)]
    assert all(map(results.workload_of, results.cells))


def test_a_pick_tells_that_its_winner_crashed_in_another_run(tmp_path):
    good, bad = Synthetic(), Synthetic()
    good.cell("ort-cpu", 10)
    bad.stop("ort-cpu", "crashed", "SIGSEGV")
    done = harness("pick", good.write(tmp_path / "a"), bad.write(tmp_path / "b"), "--json")
    assert json.loads(done.stdout)["picks"][0]["notes"] == [
        "in another run it was crashed: SIGSEGV"
    ]


LOOKALIKES = ["1e-4", "1_0", "null", "TRUE", "~", "+1.", "<<", "a\xa0b", "a://b@c", " x", "0o7"]
TEXTS = st.sampled_from(LOOKALIKES) | st.text(st.characters(exclude_categories=["C"]), min_size=1)


@settings(max_examples=150)
@given(
    name=TEXTS,
    target=TEXTS,
    key=TEXTS.filter(lambda text: "://" not in text),
    number=st.floats(0, 1e30),
)
def test_a_saved_matrix_reads_back_the_same(tmp_path_factory, name, target, key, number):
    folder = tmp_path_factory.getbasetemp()
    model = {
        "name": name,
        "op": "Relu",
        "attributes": {key: key, "list": [key, number]},
        "tolerance": number,
    }
    targets = [{"name": target, "runtime": "ort"}]
    matrix = load_matrix({"models": [model], "targets": targets, "budget": number})
    (folder / "saved.yaml").write_text(as_yaml(matrix, folder), encoding="utf-8")
    again = load_matrix(folder / "saved.yaml")
    assert (again.models, again.targets) == (matrix.models, matrix.targets)
    assert again.settings == matrix.settings


@pytest.mark.slow
def test_a_home_path_in_an_option_stays_out_of_the_results(tmp_path):
    home = tmp_path / "alice"
    target = {"runtime": "openvino", "options": {"CACHE_DIR": str(home / "blobs")}}
    (project := home / "project").mkdir(parents=True)
    done = run_matrix(
        project, models=[tiny_onnx(project)], targets=[target], env={"HOME": str(home)}
    )
    assert done.code == 0
    assert list((home / "blobs").iterdir())
    assert not [file for file in done.out.rglob("*.*") if b"alice" in file.read_bytes()]


@pytest.mark.slow
def test_an_index_must_answer_and_is_on_record(tmp_path):
    gadget = wheel(tmp_path / "simple" / "gadget", "gadget")
    (gadget.parent / "index.html").write_text(f'<a href="{gadget.name}">{gadget.name}</a>')
    (tmp_path / "empty").mkdir()
    packages = ["onnxruntime==1.22.0", "gadget", str(wheel(tmp_path, "local"))]
    targets = [
        {"name": "right", "runtime": "ort", "packages": packages, "index": "simple"},
        {"name": "wrong", "runtime": "ort", "packages": packages[:1], "index": "empty"},
    ]
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets)
    assert done.statuses == {"right": "ok", "wrong": "failed"}
    assert "does not answer with any of them" in done.cell("wrong")["reason"]
    sources = done.cell("right")["spec"]["package_sources"]
    assert sources["onnxruntime==1.22.0"] == "the default index"
    assert sources["gadget"].endswith("/simple")

    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    command = [sys.executable, "-m", "uv", "pip", "compile", "requirements.txt"]
    resolved = subprocess.check_output(command, cwd=tmp_path / "deploy", text=True)
    assert all(name in resolved for name in ("gadget==1.0", "onnxruntime==1.22.0", "local-1.0"))
