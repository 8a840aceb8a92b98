"""Runtimes that a third party adds: the manual's example, and some that go wrong."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, harness, require, run_matrix, run_script, tiny_onnx, wheel

EXAMPLE = ROOT / "tests/format1_later/example_plugin"  # as release 0.2 had it
VARIANTS = """
from harness.plugin import Converted, Runtime
from harness_reference.spec import ReferenceSpec

class Careless(ReferenceSpec):
    def resolve(self, cell):
        return {"speed": cell.no_such_field}

class Hollow(ReferenceSpec):
    backend = "no_such_module:Backend"

class Nameless(Runtime):
    formats = ("onnx",)

class Lowering(ReferenceSpec):
    precisions = ("fp32", "int8")
    converter = "converters:convert"
    converter_packages = (%r,)
"""
CONVERTERS = """
import importlib.util, shutil
import gadget
from harness.plugin import Converted

def convert(task):
    alone = importlib.util.find_spec("onnx") is None
    [first, *_] = task.calibration
    note = f"{gadget.origin}, alone: {alone}, {task.precision}, {task.shapes}, {first['x'].shape}"
    return Converted(shutil.copyfile(task.path, task.out / "copy.onnx"), [note])
"""


def register(site, **points):
    """What installing a package with these entry points leaves, and the variable that finds it."""
    info = site / "plugins-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    lines = [f"{name} = {place}" for name, place in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[harness.runtimes]", *lines]))
    return {"PYTHONPATH": str(site)}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(EXAMPLE / "harness_reference", site / "harness_reference")
    (site / "variants.py").write_text(VARIANTS % str(wheel(site, "gadget", "origin = 'own'")))
    (site / "converters.py").write_text(CONVERTERS)
    (site / "crashing.py").write_text("import a_missing_library")
    return register(
        site,
        reference="harness_reference.spec:ReferenceSpec",
        ort="variants:Hollow",
        crashing="crashing:Spec",
        **{
            name.lower(): f"variants:{name}"
            for name in ("Careless", "Hollow", "Nameless", "Lowering")
        },
    )


@pytest.fixture(scope="module")
def measured(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    targets = "reference-cpu,ort-cpu,crashing-gpu,careless-cpu,hollow-cpu,nameless-cpu"
    flags = "-t", targets, "--trials", 2, "--runs", 3, "--out", folder / "out"
    done = harness("run", tiny_onnx(folder), *flags, env=installed)
    done.out = folder / "out"
    return done


def test_the_example_in_the_docs_is_the_one_that_is_tested():
    files = [file for file in EXAMPLE.rglob("*.*") if "__pycache__" not in file.parts]
    assert len(files) > 3
    for file in files:
        shown = ROOT / "docs/example_plugin" / file.relative_to(EXAMPLE)
        assert shown.read_bytes() == file.read_bytes()


def test_it_is_ranked_beside_a_built_in_runtime(measured):
    ours, theirs = measured.cell("ort-cpu"), measured.cell("reference-cpu")
    assert (ours["status"], theirs["status"]) == ("ok", "ok")
    assert {ours["standing"], theirs["standing"]} > {"fastest"}
    assert theirs["error"] < 1e-6
    assert theirs["settings"]["device"] == "cpu"
    assert ours["spec"]["runtime_title"] == "ONNX Runtime"  # no plug-in takes a built-in's name


@pytest.mark.parametrize(
    ("target", "status", "reason"),
    [
        ("crashing-gpu", "unavailable", "a_missing_library"),
        ("nameless-cpu", "unavailable", "it sets no title"),
        ("hollow-cpu", "unavailable", "no_such_module"),
        ("careless-cpu", "failed", "no_such_field"),
    ],
)
def test_a_broken_one_costs_only_its_cells(measured, target, status, reason):
    cell = measured.cell(target)
    assert (cell["status"], reason in cell["reason"]) == (status, True)


def test_devices_lists_it(installed):
    listing = harness("devices", env=installed | {"COLUMNS": "200"}).stdout
    working, _, absent = listing.partition("Unavailable")
    assert "reference-cpu" in working
    assert "ONNX reference" in working
    assert "crashing-cpu: the plug-in crashing:Spec cannot be loaded" in absent


def test_its_results_open_where_it_is_not_installed(measured, tmp_path):
    report = harness("report", measured.out, "--out", tmp_path)
    assert report.code == 0
    assert json.loads((tmp_path / "results.json").read_bytes())["cells"][0] == measured.cells[0]
    assert "ONNX reference" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "reference-cpu" in harness("pick", measured.out).stdout
    deployed = harness("pick", measured.out, "--out", tmp_path / "deployed")
    assert deployed.code == (0 if measured.cell("ort-cpu")["standing"] == "fastest" else 2)


@pytest.mark.slow
def test_it_is_deployed_where_it_is_installed(installed, tmp_path):
    targets = ["reference-cpu", {"runtime": "reference", "precision": "fp16"}]
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets, env=installed)
    assert done.statuses == {"reference-cpu": "ok", "reference-cpu-fp16": "unsupported"}
    refused = harness("pick", done.out, "--out", tmp_path / "d")
    assert (refused.code, "not installed here" in refused.stderr) == (2, True)
    assert harness("pick", done.out, "--out", tmp_path / "d", env=installed).code == 0
    assert "onnx==" in (tmp_path / "d/requirements.txt").read_text()
    _, seen = run_script(tmp_path / "d")
    weights = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    np.testing.assert_allclose(seen["arr_0"], np.tanh(seen["x"] @ weights), rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"threads": 1}, "does not support setting `threads`"),
        ({"options": {"a": 1}}, "takes no options"),
    ],
)
def test_what_it_does_not_declare_is_refused(installed, tmp_path, keys, problem):
    targets = [{"runtime": "reference", **keys}]
    done = run_matrix(tmp_path, models=["resnet18"], targets=targets, env=installed)
    assert (done.code, problem in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_trial_and_a_conversion_run_in_environments_of_their_own(installed, tmp_path):
    targets = [
        {"name": "apart", "runtime": "reference", "packages": ["onnx==1.18.0"]},
        {"name": "lowered", "runtime": "lowering", "precision": "int8"},
    ]
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=targets, env=installed)
    require("cannot build the environment" not in done.stdout, "it needs a package index")
    assert done.statuses == {"apart": "ok", "lowered": "ok"}
    assert done.cell("apart")["actual"]["version"] == "1.18.0"
    assert "own, alone: True, int8, {'x': [-1, 8]}, (1, 8)" in done.cell("lowered")["notes"]


@pytest.mark.slow
def test_the_example_installs_and_passes_the_conformance_suite(tmp_path, monkeypatch):
    install = ["uv", "pip", "install", "--no-deps", "--target", tmp_path, EXAMPLE]
    done = subprocess.run([sys.executable, "-m", *install], capture_output=True, text=True)
    require(done.returncode == 0, done.stderr)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    suite = ["pytest", "tests/test_conformance.py", "--target", "reference-cpu"]
    done = subprocess.run([sys.executable, "-m", *suite], capture_output=True, text=True, cwd=ROOT)
    assert " 4 passed in " in done.stdout, done.stdout
