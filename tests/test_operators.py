"""`op:` models: one node, through the ordinary grid."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from support import ROOT, harness, run_matrix, write_matrix

from harness.build.requests import Describe
from harness.formats.torch import modules
from harness.matrix.models import ModelSpec
from harness.matrix.reading import load_matrix
from harness.protocol.failures import InvalidError
from harness.sources.operators import describe

QKV = {"Q": [1, 4, 5, 8], "K": [1, 2, 5, 8], "V": [1, 2, 5, 8]}
IMAGE = {"X": [1, 4, 7, 8], "W": [6, 2, 3, 2]}


def described(folder, op, inputs, attributes=None, **keys):
    entry = {"op": op, "inputs": inputs, "attributes": attributes or {}, **keys}
    return describe(Describe(model=ModelSpec.model_validate(entry), seed=0, batch_size=1), folder)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("LayerNormalization", {"X": [2, 3, 8], "Scale": [8], "B": [8]}, {"epsilon": "1e-1"}),
        ("LayerNormalization", {"Scale": {"shape": [8], "value": 2}, "X": [2, 3, 8]}, {"axis": 1}),
        ("Softmax", {"x": [2, 3, 8]}, {"axis": 1}),
        ("TopK", {"X": [9, 3], "K": {"value": 4}}, {"axis": 0, "largest": 0}),
        ("MatMul", {"left": [2, 3, 8], "right": {"shape": [8, 4], "value": 0.5}}, {}),
        ("Gemm", {"A": [8, 3], "B": [4, 8], "C": [4]}, {"transA": 1, "transB": 1, "beta": 2}),
        ("Gemm", {"A": [3, 8], "B": [8, 4]}, {"alpha": 3}),
        ("Conv", IMAGE, {"group": 2, "pads": [1, 0, 2, 1], "dilations": [2, 1]}),
        ("Conv", IMAGE | {"B": [6]}, {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ("Gelu", {"X": [3, 8]}, {"approximate": "tanh"}),
        ("Attention", QKV | {"attn_mask": [5, 5]}, {"is_causal": 1}),
        ("Attention", {n: [2, 5, 8] for n in "QKV"}, {"q_num_heads": 2, "kv_num_heads": 2}),
    ],
)  # fmt: skip
def test_pytorch_computes_the_same(tmp_path, op, inputs, attributes):
    description = described(tmp_path, op, inputs, attributes)
    random = np.random.default_rng(0)
    feed = {
        declared.name: random.standard_normal(declared.shape, np.float32)
        for declared in description.inputs
    }
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    source = replace(description.recipe, path=str(tmp_path / description.recipe.path))
    found = modules.builder(source)()(*map(torch.from_numpy, feed.values()))
    for (_, ours), theirs in zip(modules.arrays(found), session.run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)


def test_what_pytorch_would_compute_otherwise_has_no_equivalent(tmp_path):
    assert described(tmp_path, "Attention", QKV, {"softcap": 1.0}).recipe is None
    assert described(tmp_path, "Softmax", {"x": [2, 3, 4]}, opset=11).recipe is None
    assert described(tmp_path, "Hardmax", {"x": [2, 3]}).recipe is None


def test_a_node_of_constants_keeps_an_input(tmp_path):
    description = described(tmp_path, "Add", {"A": {"value": [1, 2]}, "B": {"value": 3}})
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [declared.name for declared in description.inputs] == ["A"]
    assert [tensor.name for tensor in graph.initializer] == ["B"]


def test_split_has_an_output_for_each_size(tmp_path):
    described(tmp_path, "Split", {"input": [6], "split": {"value": [1, 2, 3]}})
    assert len(onnx.load(tmp_path / "model.onnx").graph.output) == 3


def test_the_half_precision_file_holds_no_cast(tmp_path):
    described(tmp_path, "TopK", {"X": [2, 9], "K": {"value": [3]}})
    graph = onnx.load(tmp_path / "model-fp16.onnx").graph
    assert [node.op_type for node in graph.node] == ["TopK"]
    types = [port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)]
    assert types == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("SoftMaxx", {"x": [2]}, {}, "did you mean 'Softmax'"),
        ("Softmax", {"x": [2]}, {"axes": 0}, "did you mean 'axis'"),
        ("Softmax", {"x": [2]}, {"axis": 0.5}, "axis takes int"),
        ("Softmax", {"x": [2]}, {"axis": 3}, "do not fit"),
        ("Softmax", {"x": [2], "y": [2]}, {}, "no place for 2 inputs"),
        ("Softmax", {"x": {"shape": [2], "dtype": "int64"}}, {}, "it takes bfloat16"),
        ("MaxPool", {"X": [1, 1, 4, 4]}, {}, "needs the attribute kernel_shape"),
        ("TopK", {"X": [2, 3]}, {}, "needs the input K"),
        ("MatMul", {"A": ["batch", 3], "B": [4, 5]}, {}, "do not fit"),
        ("Conv", IMAGE, {}, "do not fit"),
        ("LayerNormalization", {"X": [2, 8], "Scale": [7]}, {}, "do not fit"),
    ],
)
def test_bad_input_is_refused_with_the_signature(tmp_path, op, inputs, attributes, words):
    with pytest.raises(InvalidError, match=words) as refusal:
        described(tmp_path, op, inputs, attributes)
    assert f"signature is {op.replace('SoftMaxx', 'Softmax')}(" in str(refusal.value)


def test_the_command_exits_with_2_and_the_signature(tmp_path):
    model = {"op": "TopK", "inputs": {"X": [2, 3], "K": {"value": [4]}}}
    done = harness("run", write_matrix(tmp_path, models=[model]), "--out", tmp_path / "out")
    assert done.code == 2
    assert "TopK(X, K; axis: int, largest: int, sorted: int) -> Values, Indices" in done.stderr


def test_the_example_describes_its_operators(tmp_path):
    models = load_matrix(ROOT / "configs" / "operators.yaml").models
    found = [describe(Describe(model=model, seed=0, batch_size=1), tmp_path) for model in models]
    assert found[0].inputs[0].shape == [1, 384, 1024]
    assert all(description.recipe for description in found)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    top_k = {"op": "TopK", "inputs": {"X": [4, 5000], "K": {"value": ["k"]}}, "dims": {"k": 200}}
    inputs = {"A": ["batch", 16], "B": {"shape": [16, "n"], "value": 0.5}}
    matmul = {"op": "MatMul", "inputs": inputs, "dims": {"n": [4, 8]}, "batch_sizes": [2]}
    return run_matrix(
        tmp_path_factory.mktemp("operators"),
        models=[top_k, matmul],
        targets=[
            {"runtime": "ort", "device": "cpu", "precision": ["fp32", "fp16"]},
            {"runtime": "torch", "device": "cpu", "precision": "fp16"},
            "openvino-cpu",
            {"runtime": "openvino", "device": "cpu", "precision": "bf16"},
        ],
        exclude=[{"model": "MatMul", "runtime": ["torch", "openvino"]}],
        mode="inference_only",
    )


def test_operators_pass_the_check_in_every_precision(grid):
    measured = [cell for cell in grid.cells if cell["status"] != "skipped"]
    assert [cell["status"] for cell in measured] == [*["ok"] * 4, "unsupported", *["ok"] * 4]
    assert "does not define TopK" in measured.pop(4)["reason"]
    assert all(cell["error"] < 2e-3 for cell in measured)


@pytest.mark.parametrize(("target", "item_bytes"), [("ort-cpu", 4), ("ort-cpu-fp16", 2)])
def test_the_grid_has_rates(grid, target, item_bytes):
    cell = grid.cell(target, model="MatMul[n=8]")
    assert cell["gflop_per_s"] * cell["mean_ms"] * 1e6 == pytest.approx(2 * 2 * 16 * 8)
    moved = item_bytes * (2 * 16 + 16 * 8 + 2 * 8)
    assert cell["gb_per_s"] * cell["mean_ms"] * 1e6 == pytest.approx(moved)
