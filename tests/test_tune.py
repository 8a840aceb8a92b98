"""`harness tune`, on models so small that a search takes seconds."""

import json
import re
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from scripted import echo_model, scripted, steps
from support import HARNESS, Done, eventually, harness, onnx_model, require, run_script, tiny_onnx

import harness as api
from harness.build.exporter import Exporter
from harness.build.models import describe_model
from harness.build.prepare import prepare_column
from harness.engine.plan import plan_columns
from harness.engine.probe import Survey, unprobed
from harness.matrix.reading import load_matrix
from harness.results import journal
from harness.results.records import Trial
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.progress import Progress

WIDTH, CLASSES = 768, 4


def tune(folder, model, *flags, **keys):
    """A matrix with few runs limits the search to the targets in `keys`."""
    keys = {"models": [model], "runs": 6, "targets": [{"runtime": "ort", "threads": 1}], **keys}
    (folder / "m.json").write_text(json.dumps(keys, default=str))
    done = harness("tune", folder / "m.json", "--out", folder / "tuned", *flags)
    done.out = folder / "tuned"
    return done


def outlier_model(folder):
    """Its first hidden layer has one huge activation, which drowns the others in 8 bits."""
    normal = np.random.default_rng(0).standard_normal
    shapes = [(16, WIDTH), *[(WIDTH, WIDTH)] * 7, (WIDTH, CLASSES)]
    weights = {f"w{n}": normal(s, np.float32) / s[0] ** 0.5 for n, s in enumerate(shapes)}
    for number in range(2, 8):
        weights[f"w{number}"] = np.float32(np.linalg.qr(weights[f"w{number}"])[0])
    weights["w0"][:, 0] *= 3000
    weights["w1"][0] = 0
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(9))
    text = f"net (float[batch,16] h0) => (float[batch,{CLASSES}] h9) {{ {layers} }}"
    x = normal((3000, 16), np.float32)
    scores = x @ np.linalg.multi_dot(list(weights.values()))
    clear = np.diff(np.sort(scores))[:, -1] > 0.3
    np.savez(folder / "test.npz", h0=x[clear], y=scores[clear].argmax(1))
    return onnx_model(folder / "net.onnx", text, **weights)


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return outlier_model(tmp_path_factory.mktemp("outliers"))


@pytest.mark.slow
def test_where_plain_int8_ruins_a_model_a_partly_int8_one_is_confirmed(tmp_path, outliers):
    model = {"onnx": outliers, "data": outliers.with_name("test.npz")}
    target = {"runtime": "ort", "threads": 1}
    int8 = target | {"precision": "int8", "options": {"quantization": "dynamic"}}
    done = tune(tmp_path, model, "--max-drop", "2%", targets=[int8])  # so that no speed decides
    assert done.code == 0, done.stdout + done.stderr
    [search], [found] = done.results["searches"], done.results["recommendations"]
    by_target = {tried["target"]: tried for tried in search["candidates"]}
    plain = by_target["ort-cpu-int8-t1-quantization=dynamic"]
    assert plain["outcome"] == "inaccurate"
    assert plain["score"] < 0.8
    winner = done.cell(found["target"])
    assert winner["actual"]["precision"] == "int8"
    assert winner["quality"]["drop_interval"][1] <= 0.02
    assert "Not accurate enough" in done.stdout
    assert run_script(done.out / "deploy")[0] == "ms"

    again = harness("run", done.out / "matrix.yaml", "--trials", 1, "--out", tmp_path / "again")
    again.out = tmp_path / "again"
    assert again.cell(found["target"])["quality"] == winner["quality"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "method"), [("ort", "static"), ("ort", "dynamic"), ("openvino", "static")]
)
def test_sensitive_layers_stay_in_floating_point(tmp_path, outliers, runtime, method):
    if runtime == "openvino":
        require(find_spec("nncf"), "needs the nncf extra")
    plain = {"quantization": method}
    options = [plain, plain | {"int8_error": 0.1}]
    results = api.measure_model(
        {"onnx": outliers, "data": {"file": outliers.with_name("test.npz"), "samples": 200}},
        tmp_path,
        targets=[{"runtime": runtime, "precision": "int8", "options": options}],
        trials=1,
        runs=2,
    )
    ruined, mended = results.cells
    assert ruined.status == "mismatch"
    assert (mended.status, mended.actual.precision) == ("ok", "int8")
    assert mended.quality.drop < 0.02


@pytest.mark.slow
def test_with_no_data_nothing_lossy_is_recommended(tmp_path, outliers):
    done = tune(tmp_path, outliers)
    assert done.code == 0, done.stdout + done.stderr
    [search], [found] = done.results["searches"], done.results["recommendations"]
    assert done.cell(found["target"])["spec"]["precision"] == "fp32"
    lossy = {tried["outcome"] for tried in search["candidates"] if tried["precision"] == "int8"}
    assert lossy
    assert lossy <= {"unproven", "inaccurate"}
    assert search["finished"]
    screened = journal.read(done.out / "search")
    screening_processes = {record.pid for record in screened if isinstance(record, Trial)}
    reported = {trial["pid"] for cell in done.cells for trial in cell["trials"]}
    assert screening_processes
    assert reported
    assert not reported & screening_processes
    assert "the front" in (done.out / "report.html").read_text()
    assert api.load(done.out).model_dump(mode="json") == done.results


def test_where_nothing_fits_the_nearest_is_shown(tmp_path):
    target = {"runtime": "ort", "threads": 1, "precision": "fp32"}
    done = tune(tmp_path, tiny_onnx(tmp_path), "--max-memory", "1MB", targets=[target])
    assert done.code == 1
    assert "Nothing fits. The nearest is ort-cpu-t1" in done.stdout
    assert done.results["recommendations"] == []
    assert not (done.out / "deploy").exists()


@pytest.mark.slow
def test_a_rate_gets_its_p99_and_resumes_with_a_longer_time_until_the_data_changes(tmp_path):
    x = np.random.default_rng(0).standard_normal((50, 8), np.float32)
    np.savez(tmp_path / "data.npz", x=x)
    model = {"name": "net", "onnx": tiny_onnx(tmp_path), "data": "data.npz"}
    flags = "--rate", "200", "--precision", "fp32"
    keys = {"targets": [{"runtime": "ort", "threads": 1, "concurrency": 1}]}
    done = tune(tmp_path, model, *flags, "--time", "60", **keys)
    assert "p99" in done.stdout
    assert not re.search(
        "`(duration|trials|runs)`", done.stdout
    )  # no advice on a key that tune sets itself
    assert tune(tmp_path, model, *flags, "--time", "9m", "--resume", **keys).code == 0
    np.savez(tmp_path / "data.npz", x=x + 1)
    assert "because the data of net changed;" in harness("tune", done.out).stderr


@pytest.mark.slow
def test_a_precision_that_has_met_only_noise_is_deployed_with_that_said(tmp_path):
    target = {"runtime": "ort", "threads": 1, "precision": "int8"}
    target["options"] = {"quantization": "static"}
    done = tune(tmp_path, tiny_onnx(tmp_path), "--max-error", "0.2", targets=[target])
    text = " ".join(done.stdout.split())
    assert (
        "int8 was calibrated and checked on random inputs only"
        in text.partition("Output error:")[0]
    )
    assert "Accuracy" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("kills", "finished"), [([0], True), ([0, 1], False)])
def test_a_killed_candidate_is_tried_again_or_said_to_be_left(tmp_path, kills, finished):
    fixed = {"threads": 1, "precision": "fp32"}
    slow = scripted(tmp_path, "slow", fixed, ms=10)
    quick = scripted(tmp_path, "quick", fixed, ms=1, fault="killed", at="execute", trials=kills)
    done = tune(tmp_path, echo_model(tmp_path), targets=[slow, quick])
    assert [step["name"] for step in steps(tmp_path, "load")][:3] == ["slow"] * 3
    [search], [found] = done.results["searches"], done.results["recommendations"]
    assert (search["finished"], found["target"]) == (finished, "quick" if finished else "slow")
    assert ("a better one may be left" in " ".join(done.stdout.split())) != finished


@pytest.mark.slow
def test_out_of_time_it_deploys_the_model_as_given_and_says_what_used_the_time(tmp_path):
    fixed = {"threads": 1, "precision": "fp32"}
    stuck = scripted(tmp_path, "stuck", fixed, fault="hang", at="load")
    targets = [scripted(tmp_path, "given", fixed, ms=10), stuck]
    done = tune(tmp_path, echo_model(tmp_path), "--time", "17", targets=targets)
    text = " ".join(done.stdout.split())
    assert (done.code, "Deploy: given" in text) == (0, True), text + done.stderr
    assert re.search(r"Time: \d+ s for screening.* to go on, run: harness tune", text), text


@pytest.mark.parametrize("flags", [["--time", "soon"], ["--time", "0"], ["--for", "speed"]])
def test_a_bad_flag_is_refused(tmp_path, flags):
    done = tune(tmp_path, tiny_onnx(tmp_path), *flags)
    assert (done.code, flags[0] in done.stderr, done.out.exists()) == (2, True, False)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_gives_what_is_confirmed_and_resume_goes_on(tmp_path, outliers):
    out = tmp_path / "tuned"
    command = ["tune", str(outliers), "-t", "ort-cpu", "--max-error", "0.5", "--out", str(out)]
    with subprocess.Popen([*HARNESS, *command], stdout=subprocess.PIPE, text=True) as process:
        file = out / "journal.jsonl"
        eventually(lambda: file.exists() and file.read_text().count('"type":"trial"') > 1)
        process.send_signal(signal.SIGINT)
        stopped = Done(0, process.communicate()[0], "", out)
    assert process.returncode == 130
    assert "Deploy: ort-cpu" in stopped.stdout
    [before] = stopped.results["searches"]
    assert not before["finished"]
    assert (out / "deploy/run.py").exists()

    assert harness("run", *command[1:4], "--out", out, "--resume").code == 2
    assert f"to go on, run: harness tune {out} --time 5m" in " ".join(stopped.stdout.split())
    assert "takes no --for" in harness("tune", out, "--for", "memory").stderr
    assert harness("tune", out, "--time", "6m").code == 0
    [after] = stopped.results["searches"]
    assert after["finished"]
    assert len(after["candidates"]) > len(before["candidates"])

    folders = sorted(out.iterdir())
    assert "holds the winner's deployment already" in harness(*command, "--resume").stderr
    assert sorted(out.iterdir()) == folders
    refused = harness("tune", *command[1:4], "--max-memory", "1MB", "--out", out, "--resume")
    assert (refused.code, (out / "deploy").exists()) == (1, False)
    assert "the earlier deployment is no longer the winner's" in refused.stderr


FRAGILE = """
import os, sys, time, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        if "harness.worker.measure" in sys.modules:
            {fault}
        return super().forward(x)

def build():
    return Net(8, 4)
"""


@pytest.mark.slow
def test_a_candidate_that_crashes_or_hangs_costs_only_itself(tmp_path):
    fault = "{3: os.abort, 5: lambda: time.sleep(999)}.get(torch.get_num_threads(), int)()"
    (tmp_path / "net.py").write_text(FRAGILE.format(fault=fault))
    target = {"runtime": "torch", "precision": "fp32", "options": {"compile": False, "aot": False}}
    results = api.tune(
        {"python": f"{tmp_path}/net.py:build", "inputs": {"x": ["batch", 8]}},
        tmp_path / "tuned",
        targets=[target | {"threads": [1, 3, 5]}],
        timeout=15,
    )
    reasons = {tried.target: tried.reason for tried in results.searches[0].candidates}
    assert reasons["torch-cpu-t3"].startswith("crashed")
    assert reasons["torch-cpu-t5"].startswith("timeout")
    assert results.recommendations[0].target == "torch-cpu-t1"


@pytest.mark.slow
def test_a_reference_that_nothing_needed_yet_is_computed_for_the_next_candidate(tmp_path):
    """The first column ends at once, and with it the reference that had begun beside it."""
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.ReLU()\n")
    model = {"python": f"{tmp_path}/net.py:build", "inputs": {"x": ["batch", "n"]}}
    matrix = load_matrix(
        {
            "models": [model | {"data_shapes": [{"n": 2}, {"n": 3}]}],
            "targets": [{"runtime": "torch", "options": {"aot": [True, False]}}],
        }
    )
    exporter = Exporter(Cache(), Progress(), 600)
    described = describe_model(matrix, matrix.models[0], exporter)
    survey = Survey(describe_machine(), [*map(unprobed, matrix.targets)])
    [column] = plan_columns(matrix, {described.label: described}, survey)
    errors = [prepare_column(exporter, matrix.settings, described, [c])[1] for c in column.cells]
    assert [*map(bool, errors)] == [True, False]
