"""The tests of Windows, DirectML and OpenVINO's GPU plugin, where a CPU imitates the GPU."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, require

pytestmark = pytest.mark.slow
CONFORMANCE = ["tests/test_conformance.py", "tests/test_conformance_gpu.py"]


def passes(python, *arguments, **environment):
    """How many tests pass in the tree that .ci/platforms makes. None may fail or skip."""
    require(os.environ.get("HARNESS_SOFTWARE_GPUS"), "needs the software GPUs: see .ci/platforms")
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    done = subprocess.run(
        [ROOT / ".ci/software_gpus/enter", *python, "-m", "pytest", "-v", "--durations=3",
         "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=inherited | {"PYTHONDONTWRITEBYTECODE": "1"} | environment,
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=1200,
    )  # fmt: skip
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "SKIPPED" not in done.stdout
    return int(re.search(r"(\d+) passed", done.stdout)[1])


def under_wine(folder, *arguments, display):
    """Without a display, Wine has no GPU."""
    python = [*["xvfb-run", "-a"] * display, "wine", os.environ.get("HARNESS_WINDOWS_PYTHON", "")]
    temporary = f"--basetemp=Z:{folder / 'wine'}"
    return passes(python, temporary, *arguments, DISPLAY="", PYTHONPATH=f"Z:{ROOT}")


@pytest.mark.extended
def test_windows(tmp_path):
    assert under_wine(tmp_path, "tests/test_windows.py", display=False) >= 8


def test_directml(tmp_path):
    chosen = "ort-directml and not cpp and not csharp"  # nothing here builds for Windows
    assert under_wine(tmp_path, *CONFORMANCE, "-k", chosen, display=True) >= 11


@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        pytest.param("openvino-gpu and not cpp", 11, id="python"),
        pytest.param("openvino-gpu-cpp", 4, id="cpp", marks=pytest.mark.extended),
    ],
)
def test_openvino_gpu(tmp_path, chosen, count):
    temporary = f"--basetemp={tmp_path / 'inner'}"
    assert passes([sys.executable], temporary, *CONFORMANCE, "-k", chosen) >= count


@pytest.mark.extended
def test_the_check_of_accelerators_writes_a_small_file_with_no_private_name(tmp_path):
    require(os.environ.get("HARNESS_SOFTWARE_GPUS"), "needs the software GPUs: see .ci/platforms")
    script, file = ROOT / "tests/check_accelerators.py", tmp_path / "report.json"
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    command = [ROOT / ".ci/software_gpus/enter", sys.executable, script, "--out", file]
    subprocess.run(command, env=inherited, timeout=480)
    steps = json.loads(text := file.read_text(encoding="utf-8"))["steps"]
    assert [steps[name]["exit"] for name in ("conformance", "matrix", "tune")] == [0, 0, 0]
    assert (steps["conformance"]["passed"] >= 11, steps["tune"]["deployed"]) == (True, True)
    assert steps["generation"]["cells"]  # which fail, since Mesa cannot build their kernels
    assert len(text) < 20_000
    assert not any(name in text for name in (str(ROOT), str(Path.home()), "/tmp/", platform.node()))
