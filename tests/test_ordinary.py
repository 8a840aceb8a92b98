"""Ordinary models get the right verdict, from the real command on the real runtimes."""

import numpy as np
import pytest
from support import harness, onnx_model, require, run_matrix, run_script

from harness.protocol.failures import describe

BOTH = ["ort-cpu", "openvino-cpu"]
W = np.random.default_rng(0).standard_normal((4, 4), np.float32)
STAMPS = np.arange(160).reshape(40, 4)
MODULES = """
import dataclasses, torch
from torch import nn

class Ties(nn.Linear):
    def __init__(self):
        super().__init__(4, 64)
    def forward(self, x):
        scores = super().forward(x).relu()
        return scores.topk(50).indices, scores.argsort(descending=True)[:, :50].int()

@dataclasses.dataclass
class Answer:
    noisy: torch.Tensor

class Partly(Ties):
    def forward(self, x):
        return nn.Linear.forward(self, x), Answer(x + torch.randn_like(x))

class Dropping(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x + 1, 0.5)

class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))
        self.register_buffer("cache", torch.ones(1, 4))
    def forward(self, x):
        self.count += 1
        self.cache = torch.cat([self.cache, x])
        return self.cache * self.count
"""


def stateful_ir(folder):
    import openvino as ov
    import openvino.opset13 as ops

    x, info = ops.parameter([1, 4], np.float32, name="x"), ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1, 4]), ov.Type.f32, "sum"
    state = ov.op.util.Variable(info)
    total = ops.add(ops.read_value(ops.constant(np.ones((1, 4), np.float32)), state), x)
    model = ov.Model([ops.result(total)], [ops.assign(total, state)], [x])
    ov.save_model(model, folder / "stateful.xml", compress_to_fp16=False)
    return "stateful.xml"


def files(folder):
    def model(name, text, keys=None, **weights):
        return {"onnx": str(onnx_model(folder / f"{name}.onnx", text, **weights)), **(keys or {})}

    def stamps(name, rows):
        """OpenVINO holds int64 in 32 bits, so it is wrong on one row of the forty."""
        np.save(folder / f"{name}.npy", np.where(rows == 100, 5 * 10**9, rows))
        text = (
            "m (int64[batch,4] x) => (float[batch,4] y) { phase = Mod(x, seven)"
            "  real = Cast <to = 1> (phase)  y = Where(allowed, real, mask) }"
        )
        keys = {"inputs": {"x": {"file": f"{name}.npy"}}, "batch_sizes": 3}
        allowed = np.array([True, True, True, False])
        return model(name, text, keys, seven=7, allowed=allowed, mask=np.float32(-1e9))

    return [
        stamps("late", STAMPS),
        stamps("early", np.roll(STAMPS, -25, axis=0)),
        model(
            "renamed",
            "m (float[batch,4] a, float[batch,4] b) => (float[batch,4] y)"
            "{ c = Dropout(a)  d = Dropout(b)  y = Sub(c, d) }",
        ),
        model(
            "decoder",
            'm (float[N,new,4] x, float[N,past,4] cache, float[N,1,"past + new"] mask) => (y)'
            "{ all = Concat <axis = 1> (cache, x)  y = MatMul(mask, all) }",
            {"dims": {"new": 3, "past": 0}},
        ),
        model("steps", "m (float[steps,4] x) => (float[steps,4] y) { y = MatMul(x, w) }", w=W),
        model("noise", "m (float[batch,4] x) => (y) { y = RandomNormalLike(x) }"),
        stateful_ir(folder),
    ]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return run_matrix(folder, models=files(folder), targets=BOTH)


def warned(cell, code):
    [message] = [warning["message"] for warning in cell["warnings"] if warning["code"] == code]
    return message


def test_every_row_is_checked_whatever_their_order_and_beside_a_mask(grid):
    late, early = (grid.cell("openvino-cpu", model=name) for name in ("late", "early"))
    assert (late["status"], late["checked_rows"]) == ("mismatch", 40)
    assert (early["status"], early["error"]) == ("mismatch", late["error"])
    assert late["worst_batch_error"] > late["error"] > 0.01
    right = grid.cell("ort-cpu", model="late")
    assert (right["error"], right["output_shapes"]) == (0, [[3, 4]])
    assert "the outputs of 40 of 40 rows were checked" in right["notes"]


@pytest.mark.parametrize(
    ("model", "target"),
    [("stateful", "openvino-cpu"), *((m, t) for m in ("renamed", "decoder") for t in BOTH)],
)
def test_right_with_no_help(grid, model, target):
    cell = grid.cell(target, model=model)
    assert cell["status"] == "ok", cell["reason"]
    assert cell["error"] < 1e-6


def test_a_guessed_batch_axis_and_a_random_output_are_warnings(grid):
    assert "steps" in warned(grid.cell("ort-cpu", model="steps"), "guessed_axis")
    noise = grid.cell("openvino-cpu", model="noise")
    assert (noise["status"], noise["error"]) == ("ok", None)
    assert "random" in warned(noise, "unchecked_output")


def test_an_error_without_a_message_is_told_by_its_place():
    with pytest.raises(StopIteration) as caught:
        next(iter([]))
    reason = describe(caught.value)["reason"]
    assert reason.startswith("StopIteration was raised in test_ordinary.py, line")
    assert reason.endswith(": next(iter([]))")


@pytest.mark.extended
def test_the_native_hosts_check_rows_reset_state_and_find_renamed_inputs(tmp_path):
    models = [model for model in files(tmp_path) if "decoder" not in str(model)]
    targets = [
        {"runtime": "openvino", "host": "cpp"},
        {"runtime": "ort", "host": ["cpp", "csharp"]},
    ]
    done = run_matrix(tmp_path, models=models, targets=targets, mode="inference_only")
    require("unavailable" not in done.statuses.values(), "a toolchain is missing")
    for model in ("stateful", "renamed"):
        assert done.cell("openvino-cpu-cpp", model=model)["error"] == 0
    late = [(c["status"], c["checked_rows"]) for c in done.cells if c["model"] == "late"]
    assert late == [("mismatch", 40), ("ok", 40), ("ok", 40)]


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "nets.py").write_text(MODULES)
    models = [
        {"python": f"nets.py:{name}", "inputs": {"x": ["batch", 4]}}
        for name in ("Ties", "Partly", "Dropping", "Growing")
    ]
    return run_matrix(folder, models=models, targets=["torch-cpu", "ort-cpu"], batch_sizes=2)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch-cpu", "ort-cpu"])
def test_modules_with_ties_noise_and_state(modules, target):
    ties, partly, dropping, growing = (c for c in modules.cells if c["target"] == target)
    for cell in (ties, partly, growing):
        assert (cell["status"], cell["notes"]) == ("ok", []), cell["reason"]
        assert cell["error"] < 1e-6
    assert "a part of the output" in warned(partly, "unchecked_output")
    assert (partly["output_shapes"], growing["output_shapes"]) == ([[2, 64], [2, 4]], [[3, 4]])
    assert (dropping["status"], dropping["error"]) == ("ok", None)
    assert "training" in warned(dropping, "unchecked_output")


@pytest.mark.slow
def test_a_deployment_script_times_from_the_same_state(tmp_path):
    (tmp_path / "nets.py").write_text(MODULES)
    growing = {"python": "nets.py:Growing", "inputs": {"x": ["batch", 4]}}
    targets = ["torch-cpu", {"runtime": "torch", "concurrency": 2}]
    done = run_matrix(tmp_path, models=[growing], targets=targets)
    assert done.statuses == {"torch-cpu": "ok", "torch-cpu-c2": "unsupported"}
    assert harness("pick", done.out, "--out", tmp_path / "d").code == 0
    watchful = MODULES.replace("self.count += 1", "self.count += 1; assert self.count == 1")
    (tmp_path / "d/model/nets.py").write_text(watchful)
    assert run_script(tmp_path / "d")[1]["arr_0"].shape == (2, 4)
