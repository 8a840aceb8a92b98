"""The flags of `run` that set targets' and models' keys, and what it prints around the grid."""

import os
import re
import subprocess

import pytest
from scripted import echo_model, scripted
from support import HARNESS, harness, run_matrix, tiny_onnx, write_matrix

from harness.system.lock import machine_reserved
from harness.system.progress import Progress


def listed(*arguments):
    done = harness("run", *arguments, "--dry-run")
    assert done.code == 0, done.stderr
    rows = [line.split(maxsplit=3) for line in done.stdout.splitlines()[1:-2]]
    return {row[2]: "".join(row[3:]) for row in rows}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--rate", "10,20"], ["ort-cpu-r10", "ort-cpu-r20"]),
        (["--concurrency", "2", "--concurrency", "4"], ["ort-cpu-c2", "ort-cpu-c4"]),
        (["--rate", "5,max", "--max-p99", "50ms"], ["ort-cpu-r5", "ort-cpu-rmax-p99=50ms"]),
    ],
)
def test_a_load_is_given_to_every_target(flags, names):
    assert list(listed("resnet18", "-t", "ort-cpu", *flags)) == names


def test_a_target_stays_excluded_under_the_name_that_a_flag_gives_it(tmp_path):
    keys = {"targets": ["ort-cpu", "torch-cpu"], "exclude": [{"target": "torch-cpu"}]}
    cells = listed(write_matrix(tmp_path, models=["resnet18"], **keys), "--rate", "10")
    assert cells == {"ort-cpu-r10": "", "torch-cpu-r10": "excluded by the matrix"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--rate", "fast"], "--rate: expected max, or requests a second"),
        (["--concurrency", "0"], "--concurrency: "),
        (["--rate", "max"], "--max-p99 go together"),
        (["--weights", "missing.pt"], "missing.pt"),
    ],
)
def test_a_bad_value_names_its_flag(flags, words):
    done = harness("run", "resnet18", *flags, "--dry-run")
    assert done.code == 2
    assert done.stderr.count(words) == 1


def test_a_dry_run_shows_what_the_matrix_alone_makes_unsupported(tmp_path):
    targets = ["torch-cpu", "ort-cpu", {"runtime": "ort", "device": "directml", "concurrency": 2}]
    assert listed(write_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets)) == {
        "torch-cpu": "unsupported: PyTorch does not load ONNX files",
        "ort-cpu": "",
        "ort-directml-c2": "unsupported: DmlExecutionProvider runs one request at a time in a "
        "session",
    }
    [why] = listed("resnet18", "-t", "torch-cpu", "--precision", "int4").values()
    assert why == "unsupported: PyTorch cannot be set to int4"


def test_a_pipe_gets_a_line_a_round_and_the_last_words_are_a_command_that_works(tmp_path):
    targets = [scripted(tmp_path, name) for name in "ab"]
    flags = "--trials", 2, "-b", "1", "--max-drop", "2%"
    done = run_matrix(tmp_path, *flags, models=[echo_model(tmp_path)], targets=targets)
    assert re.findall(r"round \d.*", done.stderr) == ["round 1 of 2: a, b", "round 2 of 2: a, b"]
    assert "".join(done.stdout.split()).endswith(
        f"harnesstune{tmp_path}/matrix.yaml--batch-sizes1--max-drop2%"
    )


@pytest.mark.parametrize("command", [[], ["run"], ["pick"]])
def test_the_help_shows_no_type_for_a_flag(command):
    text = harness(*command, "--help").stdout
    assert "--help" in text
    assert "bool" not in text.lower()


def test_pick_writes_a_cached_deployment_while_another_command_measures(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    target = {"runtime": "ort", "precision": "int8", "options": {"quantization": "dynamic"}}
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=[target])
    command = [*HARNESS, "pick", done.out, "--out"]
    with machine_reserved(Progress()):
        subprocess.run([*command, tmp_path / "cached"], check=True, timeout=60)
        empty = os.environ | {"HARNESS_CACHE": str(tmp_path / "empty")}
        pipe = {"stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, tmp_path / "new"], env=empty, **pipe) as process:
            assert any("waiting for another harness command" in line for line in process.stderr)
            process.kill()
    assert (tmp_path / "cached/run.py").exists()
