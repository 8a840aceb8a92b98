"""What earlier releases stored and offered. Those files are never rewritten, and must hold."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import harness, run_script
from surface import surface

from harness.commands.deploy import deploy_winners
from harness.results import journal
from harness.results.summary import load
from harness.system.progress import Progress

STORED = Path(__file__).with_name("format1")
WIDE = Path(__file__).with_name("format1_wide")  # with its models, so that it can be deployed
WEIGHTS = ((np.arange(32).reshape(4, 8) % 5 - 2) / 8).T  # of those models
LATER = Path(__file__).with_name("format1_later")  # what 0.2.0 wrote, with its models
FOLDERS = [
    STORED,
    WIDE / "run",
    *(LATER / name for name in ("data", "paced", "generated", "tuned")),
]
every_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
# What a later release may compute better. The rest is as measured.
JUDGED = {
    "rank",
    "ranks",
    "standing",
    "ratio",
    "ratio_interval",
    "interval_ms",
    "items_per_s_interval",
}
WORDED = {"warnings", "notes", "recommendations"}


def assert_holds(found, stored, free=()):
    """Every stored field is there, with its value unless it is `free`. New ones may be too."""
    if isinstance(stored, dict):
        assert stored.keys() <= found.keys()
        for key in stored.keys() - free:
            assert_holds(found[key], stored[key], free)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair, free)
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored)


@every_folder
def test_every_record_is_read_whole(folder):
    stored = list(map(json.loads, (folder / journal.NAME).read_bytes().splitlines()))
    assert len({record["type"] for record in stored}) == (5 if LATER in folder.parents else 6)
    assert_holds([record.model_dump(mode="json") for record in journal.read(folder)], stored)


@every_folder
def test_its_results_keep_every_field_and_figure(folder, tmp_path):
    assert harness("report", folder, "--out", tmp_path).code == 0
    found, stored = (
        json.loads((place / "results.json").read_bytes()) for place in (tmp_path, folder)
    )
    assert_holds(found, stored, JUDGED | WORDED | {"log"})  # a report's folder files logs anew
    statuses = {"ok"} if LATER in folder.parents else {"ok", "mismatch", "failed", "skipped"}
    assert {cell["status"] for cell in found["cells"]} >= statuses


def test_it_can_be_picked_from_and_compared():
    picks = json.loads(harness("pick", STORED, "--json").stdout)["picks"]
    assert {pick["model"]: pick["target"] for pick in picks}["sum"] == "ort-cpu"
    assert harness("compare", STORED, STORED, "--fail-above", "10%").code == 0


def test_every_flag_key_field_and_name_is_still_there(tmp_path):
    texts = ((release / "surface.txt").read_text(encoding="utf-8") for release in (WIDE, LATER))
    assert not {line for text in texts for line in text.splitlines()} - surface(tmp_path)


def test_every_status_opens_with_a_profile_beside_it(tmp_path):
    assert harness("report", WIDE / "run", WIDE / "profile", "--out", tmp_path).code == 0
    assert len({cell.status for cell in load(tmp_path).cells}) == 9
    assert "matrix product" in (tmp_path / "report.html").read_text(encoding="utf-8")
    found, stored = (
        place / "profile.json" for place in (tmp_path / "profiles/1", WIDE / "profile")
    )
    assert_holds(json.loads(found.read_bytes()), json.loads(stored.read_bytes()))


def deployed(out, model, target, folder=WIDE / "run"):
    results = load(folder)
    cell = results.cell(model=model, batch_size=1, target=target)
    deploy_winners([folder], results, [cell], out, False, Progress())
    return run_script(out)


@pytest.mark.parametrize(
    ("model", "target", "unit", "tolerance"),
    [
        ("shapes", "ort", "ms", 1e-6),
        ("shapes", "ort-cpu-int8", "ms", 0.05),
        ("shapes", "openvino-cpu-fp16", "ms", 1e-2),
        ("shapes", "openvino-cpu-c2", "items/s", 1e-6),
        ("rows", "openvino-cpu", "ms", 1e-6),
        ("linear", "torch-cpu-int8", "ms", 0.05),
    ],
)
@pytest.mark.slow
def test_its_cells_can_be_deployed(tmp_path, model, target, unit, tolerance):
    printed, seen = deployed(tmp_path / "out", model, target)
    expected = seen["x"] @ WEIGHTS
    assert printed == unit
    error = np.linalg.norm(seen["arr_0"] - expected) / np.linalg.norm(expected)
    assert (1e-4 if "int8" in target else 0) <= error < tolerance


@pytest.mark.parametrize(
    ("model", "target", "shape"),
    [("softmax", "ort", (4, 8)), ("shufflenet", "torch-cpu", (1, 1000))],
)
@pytest.mark.slow
def test_models_without_a_file_keep_their_identity(tmp_path, model, target, shape):
    assert deployed(tmp_path / "out", model, target)[1]["arr_0"].shape == shape


def test_its_settings_are_rebuilt_from_what_was_asked_and_what_ran():
    results = load(WIDE / "run")

    def settings(target):
        return results.cell(model="linear", batch_size=1, target=target).settings

    assert settings("ort")["intra_op_num_threads"] == 1
    assert settings("ort")["graph_optimization_level"] == "ORT_ENABLE_BASIC"
    assert settings("ort-cpu-c2")["intra_op_num_threads"] == 0
    assert settings("torch-cpu-int8")["quantize_dynamic"]
    assert settings("torch-mps") is None
    # That machine had two cores, and no fp16.
    assert settings("openvino-cpu-fp16")["properties"] == {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": "2",
        "INFERENCE_PRECISION_HINT": "f32",
    }


@pytest.mark.parametrize(
    ("folder", "model", "target"),
    [
        ("data", "repeated", "static"),
        ("data", "own", "ort-cpu"),
        ("tuned", "net", "ort-cpu-int8-t1-quantization=weights"),
        pytest.param("generated", "llama", "ort-cpu", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_cells_with_data_can_be_deployed(tmp_path, folder, model, target):
    assert deployed(tmp_path / "out", model, target, LATER / folder)[0] == "ms"
