"""An accelerator, beyond test_conformance.py: precisions, load, profiles and scripts."""

import json

import numpy as np
import onnxruntime
import pytest
from support import convolutional_onnx, harness, run_matrix, run_script, write_matrix

from harness.matrix.targets import parse_shorthand

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
TARGETS = ["ort-cuda", "ort-tensorrt", "ort-directml", "openvino-gpu"]
SHARED = {"batch_sizes": [2], "duration": 0.2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return {"onnx": convolutional_onnx(tmp_path_factory.mktemp("gpu")), "dims": {"width": 6}}


@pytest.fixture(scope="module", params=TARGETS)
def plain(request, model):
    """A run of the first such device."""
    target = parse_shorthand(f"{request.param}:0") | {"name": "gpu"}
    done = run_matrix(model["onnx"].parent, models=[model], targets=[target], **SHARED)
    if done.statuses["gpu"] == "unavailable":
        pytest.skip(done.cell("gpu")["reason"])
    return target, done


def test_the_machine_is_not_said_to_lack_a_gpu(plain):
    _, done = plain
    assert done.statuses == {"gpu": "ok"}
    assert "no GPU" not in (done.out / "grid.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("precision", "most"), [("fp16", 1e-2), ("auto", 1e-2), ("int8", 0.1)])
def test_a_lower_precision_is_right_and_named(plain, model, tmp_path, precision, most):
    target = plain[0] | {"precision": precision}
    cell = run_matrix(tmp_path, models=[model], targets=[target], **SHARED).cell("gpu")
    assert cell["status"] == "ok", cell["reason"]
    assert cell["error"] < most
    emulated = "emulated_precision" in [warning["code"] for warning in cell["warnings"]]
    assert precision == "auto" or emulated == (cell["actual"]["precision"] != precision)
    assert precision == "auto" or cell["error"] > plain[1].cell("gpu")["error"]


def test_serves_two_clients_or_says_that_it_cannot(plain, model, tmp_path):
    target = plain[0] | {"concurrency": 2}
    cell = run_matrix(tmp_path, models=[model], targets=[target], **SHARED).cell("gpu")
    if target["device"].startswith("directml"):
        assert cell["status"] == "unsupported"
    else:
        assert cell["status"] == "ok", cell["reason"]
        assert cell["items_per_s"] == pytest.approx(2 * cell["trials"][0]["requests_per_s"])


def test_a_profile_has_every_heavy_operator_or_says_what_it_lacks(plain, model, tmp_path):
    matrix = write_matrix(tmp_path, models=[model], targets=[plain[0]], **SHARED)
    done = harness("profile", matrix, "--out", tmp_path / "out")
    [cell] = json.loads((tmp_path / "out" / "profile.json").read_bytes())["cells"]
    assert cell["status"] == "ok", cell["reason"]
    codes = [warning["code"] for warning in cell["warnings"]]
    assert ("incomplete_profile" in codes) == ("incomplete_profile" in done.stdout)
    if not plain[0]["device"].startswith("tensorrt"):  # which runs one engine
        assert {"convolution", "matrix product"} <= {family["name"] for family in cell["families"]}
    timed = {family["name"] for family in cell["families"] if family["mean_ms"]}
    assert {"convolution", "matrix product"} <= timed or codes == ["incomplete_profile"]


def test_the_deployment_script_gives_the_right_answer(plain, model, tmp_path):
    assert harness("pick", plain[1].out, "--out", tmp_path / "deploy").code == 0
    unit, seen = run_script(tmp_path / "deploy")
    session = onnxruntime.InferenceSession(model["onnx"], providers=["CPUExecutionProvider"])
    [expected] = session.run(None, {name: seen[name] for name in ("image", "bias")})
    assert unit == "ms"
    np.testing.assert_allclose(seen["arr_0"], expected, rtol=1e-4, atol=1e-4)
