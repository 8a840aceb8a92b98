"""Converted files take the same inputs, hold the precision that they claim, and stay close."""

import importlib.util

import numpy as np
import onnx
import pytest
from exporting import Model, ask, constant, error, linear, node, run_onnx, save, value, weight
from onnx.numpy_helper import to_array
from support import require

from harness import registry
from harness.build.requests import Convert, Reshape
from harness.protocol.failures import UnavailableError, UnsupportedError

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}


def converted(model, runtime, precision):
    """The converted file as a model of its own, its output on the original's inputs, and notes."""
    if (runtime, precision) == ("openvino", "int8"):
        require(importlib.util.find_spec("nncf"), "nncf is not installed")
    converter = registry.runtime(runtime).converter
    settings = {"converter": converter, "precision": precision, "dims": {"batch": 2}, "seed": 0}
    answer, out = ask(
        Convert(path=model.spec.file, inputs=model.inputs(), **settings), model.folder
    )
    path, feed = out / answer.file, model.feed()
    if runtime == "ort":
        return Model(model.folder, onnx=path), run_onnx(path, feed)[0], answer.notes
    import openvino as ov

    compiled = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return Model(model.folder, openvino=path), compiled(feed)[0], answer.notes


@pytest.mark.parametrize(
    ("runtime", "precision", "least", "most"),
    [
        ("ort", "fp16", 1e-5, 2e-3),
        ("ort", "int8", 1e-3, 5e-2),
        ("openvino", "fp32", 0, 1e-6),
        ("openvino", "fp16", 1e-5, 2e-3),
        ("openvino", "int8", 1e-3, 5e-2),
    ],
)
def test_a_conversion_holds_its_precision(tmp_path, runtime, precision, least, most):
    (own := tmp_path / "own").mkdir()
    model = Model(tmp_path, onnx=linear(own / "m.onnx", **EXTERNAL))
    result, output, notes = converted(model, runtime, precision)
    assert result.description.precision == precision
    assert (result.declared["x"].dtype, output.dtype) == ("float32", np.float32)
    assert least <= error(output, run_onnx(model.spec.file, model.feed())[0]) < most
    assert ("random data only" in "".join(notes)) == (precision == "int8")
    assert sorted(file.name for file in own.iterdir()) == ["m.onnx", "weights.bin"]


def test_fp16_never_serialises_external_weights(tmp_path, monkeypatch):
    """Past 2 GB, protobuf cannot."""
    infer, sizes = onnx.shape_inference.infer_shapes, []

    def noting_size(model, **keys):
        sizes.append(model.ByteSize())
        return infer(model, **keys)

    model = Model(tmp_path, onnx=linear(tmp_path / "m.onnx", **EXTERNAL))
    monkeypatch.setattr(onnx.shape_inference, "infer_shapes", noting_size)
    converted(model, "ort", "fp16")
    assert 0 < max(sizes) < (tmp_path / "weights.bin").stat().st_size


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_int8_calibrates_on_the_given_rows(tmp_path, runtime):
    """Calibrated on values in [0, 1), these would all be clipped."""
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(0, 100, (20, 64)))
    model = Model(tmp_path, onnx=linear(tmp_path / "m.onnx"), inputs={"x": {"file": "rows.npy"}})
    _, output, notes = converted(model, runtime, "int8")
    assert notes == ["int8 was calibrated on 20 of the given samples"]
    assert error(output, run_onnx(model.spec.file, model.feed())[0]) < 0.1


def test_an_old_opset_still_gets_a_scale_for_each_channel(tmp_path):
    """With one scale for all weights, the small column would round to zero."""
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    ends = [value("x", ["batch", 2])], [value("y", ["batch", 2])]
    weights = [constant("w", [[1000, 1], [-1000, -1]], np.float32)]
    model = Model(tmp_path, onnx=save(tmp_path / "m.onnx", nodes, *ends, weights, opset=11))
    stored = onnx.load(converted(model, "ort", "int8")[0].spec.onnx).graph.initializer
    (quantised,) = (to_array(t) for t in stored if t.dims == [2, 2])
    np.testing.assert_array_equal(quantised[:, 0], quantised[:, 1])


def test_onnx_runtime_quantises_attention_dynamically(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "x"], ["y"]),
    ]
    ends = [value("x", ["batch", 8, 16])], [value("y", ["batch", 8, 16])]
    model = Model(tmp_path, onnx=save(tmp_path / "m.onnx", nodes, *ends, [weight("w", 16, 8)]))
    result, output, notes = converted(model, "ort", "int8")
    assert (result.description.precision, "dynamic" in notes[0]) == ("int8", True)
    assert 0 < error(output, run_onnx(model.spec.file, model.feed())[0]) < 5e-2


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_a_file_left_in_floats_is_never_called_int8(tmp_path, runtime):
    ends = [value("x", ["batch", 4])], [value("y", ["batch", 4])]
    model = Model(tmp_path, onnx=save(tmp_path / "m.onnx", [node("Sin", ["x"], ["y"])], *ends))
    with pytest.raises(UnsupportedError, match="nothing to quantise"):
        converted(model, runtime, "int8")


def test_onnx_runtime_has_no_bf16_converter(tmp_path):
    with pytest.raises(UnavailableError, match="bf16"):
        converted(Model(tmp_path, onnx=linear(tmp_path / "m.onnx")), "ort", "bf16")


def test_a_fixed_batch_can_be_declared_free(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Tanh", ["h"], ["y"])]
    ends = [value("x", [1, 4])], [value("y", [1, 4])]
    path = save(tmp_path / "m.onnx", nodes, *ends, [weight("w", 4, 4)], **EXTERNAL)
    model = Model(tmp_path, onnx=path, inputs={"x": ["batch", 4]})
    answer, out = ask(Reshape(format="onnx", path=path, inputs=model.inputs()), tmp_path)
    rows = model.feed(batch=3)["x"]
    expected = np.concatenate([run_onnx(path, {"x": row[None]})[0] for row in rows])
    assert error(run_onnx(out / answer.file, {"x": rows})[0], expected) < 1e-6
