"""The smaller commands, and the Python API."""

import subprocess
import sys

import numpy as np
import onnxruntime
import openvino
import pytest
from scripted import echo_model, scripted
from support import ROOT, harness, tiny_onnx

import harness as api


def test_a_dry_run_lists_cells_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "harness", "run", "configs/matrix.yaml"]
    done = subprocess.run([*command, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.count("efficientnet_b4") == 24
    assert "21 of 24 cells" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"numpy", "torch", "onnx", "matplotlib"}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", "missing.yaml"], "missing.yaml: No such file"),
        (["run", "missing.onnx"], "no such file: missing.onnx"),
        (["run", "tiny.onnx", "--targets", "ort-cpuu"], "--targets: unknown target 'ort-cpuu'"),
        (["run", "tiny.onnx", "--shape", "1x8"], "--shape: expected one NAME=VALUE"),
        (["run", "tiny.onnx", "--shape", "y=1x8"], "no such input; choose from x"),
        (["run", "tiny.onnx", "--resume"], "--resume needs"),
        (["run", "tiny.onnx", "--out", "."], "is not empty"),
        (["run", "tiny.onnx", "--out", "tiny.onnx"], "is a file"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, arguments, says):
    model = tiny_onnx(tmp_path)
    done = harness(*arguments, cwd=tmp_path)
    assert (done.code, done.stdout) == (2, "")
    assert says in done.stderr
    assert list(tmp_path.iterdir()) == [model]


def test_devices_lists_what_runs_and_why_the_rest_does_not():
    working, absent = harness("devices").stdout.split("Unavailable")
    assert all(f"{runtime}-cpu" in working for runtime in ("torch", "ort", "openvino"))
    assert ("ort-coreml:" if sys.platform != "darwin" else "ort-directml:") in absent


def test_init_writes_a_matrix_that_loads_and_never_overwrites(tmp_path):
    assert harness("init", cwd=tmp_path).code == 0
    assert "resnet18" in harness("run", "matrix.yaml", "--dry-run", cwd=tmp_path).stdout
    assert (tmp_path / "matrix.schema.json").exists()
    (tmp_path / "matrix.yaml").write_text("mine")
    assert harness("init", cwd=tmp_path).code == 2
    assert (tmp_path / "matrix.yaml").read_text() == "mine"


def test_shell_completion_offers_the_commands():
    env = {"_HARNESS_COMPLETE": "complete_bash", "COMP_WORDS": "harness de", "COMP_CWORD": "1"}
    assert harness(env=env).stdout.split() == ["devices"]


@pytest.mark.slow
def test_exported_files_stand_alone_and_a_second_export_makes_nothing(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef net(): return torch.nn.Linear(6, 3)\n")
    arguments = ["net.py:net", "--shape", "x=batch,6", "--precision", "fp16", "--out"]
    first = harness("export", *arguments, "one", cwd=tmp_path)
    assert (first.code, "exporting" in first.stderr) == (0, True)
    script = [sys.executable, ROOT / "export/export_onnx.py", *arguments, "two"]
    second = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "exporting" not in second.stderr
    x = np.random.default_rng(0).random((7, 6), np.float32)
    [expected] = onnxruntime.InferenceSession(tmp_path / "two/net.onnx").run(None, {"x": x})
    assert expected.shape == (7, 3)
    for name in ("net.xml", "net-fp16.xml", "net-fp16.onnx"):
        fp32 = {"INFERENCE_PRECISION_HINT": "f32"}
        found = openvino.compile_model(tmp_path / "two" / name, "CPU", fp32)(x)[0]
        np.testing.assert_allclose(found, expected, atol=2e-3 if "fp16" in name else 1e-6)


def test_a_target_that_cannot_have_a_file_fails_an_export_only_where_it_is_named(tmp_path):
    (tmp_path / "matrix.yaml").write_text(f"models: [{tiny_onnx(tmp_path)}]\ntargets: [onert-cpu]")
    done = harness("export", tmp_path / "matrix.yaml", "--out", tmp_path / "files")
    assert done.code == 0, done.stderr
    assert [file.suffix for file in sorted((tmp_path / "files").iterdir())] == [".bin", ".xml"]
    assert "not written" in done.stderr
    named = ["--targets", "onert-cpu,openvino-cpu", "--out", tmp_path / "more"]
    assert harness("export", tmp_path / "matrix.yaml", *named).code == 1


def test_the_python_api(tmp_path, capfd):
    matrix = {"models": [echo_model(tmp_path)], "targets": [scripted(tmp_path, "a", ms=7)]}
    results = api.measure(matrix, tmp_path / "out", trials=2, batch_sizes=(1, 2), only="*@2")
    assert [(cell.batch_size, cell.status, cell.mean_ms) for cell in results.cells] == [
        (1, "skipped", None),
        (2, "ok", 7),
    ]
    assert isinstance(results.cells[0], api.Cell)
    assert api.load(tmp_path / "out") == results
    assert capfd.readouterr() == ("", "")
    with pytest.raises(api.BadInputError, match="did you mean 'trials'"):
        api.measure(matrix, trails=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["someone/net", "timm/resnet18.absent"])
def test_export_takes_a_hub_name_as_run_does(tmp_path, name):
    def failure(command):
        done = harness(command, name, "--out", tmp_path / command, env={"HF_HUB_OFFLINE": "1"})
        assert "torchvision" not in done.stderr
        return done.code

    assert failure("export") == failure("run") != 0
