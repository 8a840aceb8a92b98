"""An export is returned only with the truth about how far it agrees with PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from exporting import Model, ask, error, run_onnx

from harness.build.requests import Export
from harness.formats.onnx import export as to_onnx
from harness.formats.torch import modules
from harness.protocol.failures import UnsupportedError

FACTORIES = """
import numpy, torch
from torch import nn

def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

class Several(nn.Module):
    def forward(self, x, unused, gain):
        return {"sum": x.sum(1) * gain, "pair": (x.argmax(-1), None, x + 1)}

class FrozenLength(nn.Module):
    def forward(self, x):
        return torch.tanh(x) * float(numpy.sqrt(len(x)))

class OneOutputARow(nn.Module):
    def forward(self, x):
        return [row * 2 for row in x]

class TwoFaced(nn.Module):
    def forward(self, x):
        return x + torch.onnx.is_in_onnx_export()

class NoSuchOperator(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 2, x + 1)
"""


def described(folder, name, inputs=None):
    (folder / "nets.py").write_text(FACTORIES)
    return Model(folder, python=f"nets.py:{name}", inputs=inputs or {"x": ["batch", "length", 16]})


def exported(model, checks=({"batch": 1, "length": 5},), opset=None, **fixed):
    recipe = model.description.recipe
    task = Export(
        format="onnx", recipe=recipe, inputs=model.inputs(**fixed), checks=checks, opset=opset
    )
    answer, out = ask(task, model.folder)
    assert [file.name for file in out.iterdir()] == ([answer.file.name] if answer.file else [])
    return answer, answer.file and out / answer.file


def test_one_export_serves_sizes_that_it_never_saw(tmp_path):
    model = described(tmp_path, "encoder_layer")
    answer, path = exported(model)
    proto = onnx.load(path)
    assert (answer.notes, proto.opset_import[0].version) == ([], 18)
    assert proto.ir_version <= 10
    assert str(tmp_path).encode() not in path.read_bytes()
    assert Model(tmp_path, onnx=path).declared["x"].shape == ["batch", "length", 16]
    module = modules.builder(model.description.recipe)()
    for batch, length in ((1, 1), (7, 9)):
        feed = model.feed(batch, length=length)
        expected = module(torch.tensor(feed["x"])).detach().numpy()
        assert error(run_onnx(path, feed)[0], expected) < 1e-5


@pytest.mark.parametrize("exporter", ["quick", "dynamo", "torchscript"])
def test_nested_outputs_and_unused_inputs_keep_their_places(tmp_path, monkeypatch, exporter):
    if exporter != "quick":
        monkeypatch.setattr(to_onnx, "_QUICKLY_TRACED", ())
    if exporter == "torchscript":
        monkeypatch.setitem(to_onnx._EXPORTERS, "dynamo", lambda *_: 1 / 0)
    model = described(tmp_path, "Several", {"gain": [], "x": ["batch", 4], "unused": ["batch"]})
    answer, path = exported(model, opset=19)
    assert ("TorchScript" in "".join(answer.notes)) == (exporter == "torchscript")
    proto = onnx.load(path)
    assert [output.name for output in proto.graph.output] == ["sum", "pair.0", "pair.2"]
    assert proto.opset_import[0].version == 19
    feed = model.feed(5)
    total, best, more = run_onnx(path, feed)
    assert error(total, feed["x"].sum(1) * feed["gain"]) < 1e-6
    np.testing.assert_array_equal(best, feed["x"].argmax(-1))
    np.testing.assert_array_equal(more, feed["x"] + 1)


def test_a_frozen_batch_size_is_noticed_and_a_static_export_is_right(tmp_path):
    model = described(tmp_path, "FrozenLength", {"x": ["batch", 4]})
    answer, _ = exported(model, checks=[{"batch": 2}])  # the example's size proves nothing
    assert answer.file is None
    assert answer.problem == (
        "it differs from PyTorch at batch 3: output has a relative error of 0.18, "
        "above the tolerance of 0.001"
    )
    _, path = exported(model, checks=[{"batch": 3}], batch=3)
    feed = model.feed(3)
    assert error(run_onnx(path, feed)[0], np.tanh(feed["x"]) * 3**0.5) < 1e-5


def test_outputs_that_grow_with_the_batch_cannot_be_free(tmp_path):
    answer, _ = exported(described(tmp_path, "OneOutputARow", {"x": ["batch", 4]}))
    assert (answer.file, "number of outputs" in answer.problem) == (None, True)


def test_a_static_export_that_disagrees_is_returned_with_the_doubt(tmp_path):
    answer, path = exported(described(tmp_path, "TwoFaced", {"x": [2, 4]}))
    assert path.is_file()
    assert "differs from PyTorch: output has a relative error" in answer.notes[-1]


def test_a_model_that_does_not_export_is_unsupported_with_the_operator(tmp_path):
    with pytest.raises(UnsupportedError, match=r"does not export to ONNX: .*zeta"):
        exported(described(tmp_path, "NoSuchOperator", {"x": [2, 4]}))


def test_a_pt2_file_exports(tmp_path):
    module, free = torch.nn.Linear(4, 2), ({0: torch.export.Dim("rows")},)
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "m.pt2")
    model = Model(tmp_path, pt2="m.pt2")
    feed = model.feed(5)
    expected = module(torch.tensor(feed["input"])).detach().numpy()
    assert error(run_onnx(exported(model)[1], feed)[0], expected) < 1e-5
