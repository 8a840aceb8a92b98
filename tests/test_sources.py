"""Every source is described truly, and what is not a model is refused in plain words."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from exporting import Model, error, linear, node, outputs, save, value, weight
from onnx import TensorProto as T

from harness.build.requests import Describe, ExporterJob
from harness.formats.torch import modules, weights
from harness.formats.torch.flattened import Flattened
from harness.protocol.failures import InvalidError
from harness.worker import boot

EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
EXAMPLES = Path(__file__).parents[1] / "export" / "models.py"


def factory(folder, body, inputs=None, **entry):
    (folder / "net.py").write_text(f"import os, torch\nfrom torch import nn\n{body}\n")
    return Model(folder, python="net.py:build", inputs=inputs or {"x": ["batch", 4]}, **entry)


def forward(signature, result):
    return f"class build(nn.Module):\n    def forward(self, {signature}): return {result}"


def test_an_onnx_file_is_described_without_pytorch(tmp_path):
    model = Model(tmp_path, onnx=linear(tmp_path / "m.onnx"))
    job = ExporterJob(task=Describe(model=model.spec, seed=0, batch_size=1), out=tmp_path)
    (tmp_path / "job.json").write_text(job.model_dump_json())
    command = [
        sys.executable,
        "-I",
        "-v",
        boot.__file__,
        tmp_path,
        "harness.build.exporter_process",
    ]
    log = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    assert json.loads((tmp_path / "answer.json").read_text())["inputs"][0]["shape"] == ["batch", 64]
    assert "import 'onnx'" in log
    assert "import 'torch'" not in log


def test_a_weight_listed_as_an_input_is_not_fed(tmp_path):
    inputs = [value("x", [None, -1, 4]), value("w", [4, 4])]
    nodes, weights = [node("MatMul", ["x", "w"], ["y"])], [weight("w", 4, 4)]
    path = save(tmp_path / "m.onnx", nodes, inputs, [value("y", None)], weights)
    declared = Model(tmp_path, onnx=path).declared
    assert {name: item.shape for name, item in declared.items()} == {"x": [None, None, 4]}


def test_external_weights_count_in_size_and_content(tmp_path):
    path, data = linear(tmp_path / "m.onnx", **EXTERNAL), tmp_path / "weights.bin"
    before = Model(tmp_path, onnx=path).description
    assert before.files == [path, data]
    assert before.size_bytes == path.stat().st_size + 64 * 32 * 4
    data.write_bytes(data.read_bytes()[::-1])
    assert Model(tmp_path, onnx=path).description.content != before.content
    data.write_bytes(b"half")
    with pytest.raises(InvalidError, match=r"weights\.bin is cut short"):
        Model(tmp_path, onnx=path)
    data.unlink()
    with pytest.raises(InvalidError, match=r"weights\.bin, which is missing"):
        Model(tmp_path, onnx=path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_weights_outside_the_folder_are_refused(tmp_path, way):
    model = onnx.load(linear(tmp_path / "m.onnx", **EXTERNAL), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    if way == "link":
        (inner / "weights.bin").symlink_to(tmp_path / "weights.bin")
    else:
        place = "../weights.bin" if way == "parent" else str(tmp_path / "weights.bin")
        model.graph.initializer[0].external_data[0].value = place
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidError, match="outside its own folder"):
        Model(tmp_path, onnx=inner / "m.onnx")


@pytest.mark.parametrize(
    ("key", "content", "says"),
    [
        ("onnx", b"", "is empty"),
        ("onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        ("onnx", b"PK\x03\x04", "perhaps a PyTorch file"),
        ("onnx", b"hello", "not an ONNX model"),
        ("openvino", b"<net", "as OpenVINO IR"),
        ("pt2", b"hello", "torch.export.save"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, key, content, says):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(InvalidError, match=says) as refusal:
        Model(tmp_path, **{key: "model"})
    assert refusal.value.key == (key,)


def test_an_onnx_file_cut_anywhere_is_refused(tmp_path):
    whole = linear(tmp_path / "m.onnx").read_bytes()
    for size in [*range(1, 40), *range(len(whole) - 40, len(whole))]:
        (tmp_path / "m.onnx").write_bytes(whole[:size])
        with pytest.raises(InvalidError, match="cut short"):
            Model(tmp_path, onnx="m.onnx")


def test_half_precision_weights_set_the_precision(tmp_path):
    nodes = [node("Cast", ["x"], ["h"], to=T.FLOAT16), node("MatMul", ["h", "w"], ["y"])]
    ends = [value("x", [1, 4])], [value("y", [1, 4], T.FLOAT16)]
    path = save(tmp_path / "m.onnx", nodes, *ends, [weight("w", 4, 4, dtype=np.float16)])
    assert Model(tmp_path, onnx=path).description.precision == "fp16"


@pytest.mark.parametrize("name", ["mobilenet_v2", "squeezenet1_1"])
def test_seeded_weights_give_outputs_worth_checking(tmp_path, name):
    """As initialised, these answer about 1e-9, and nearly the same for any input."""
    model = Model(tmp_path, torchvision=name)
    first, second = outputs(model, model.feed())["output"]
    assert model.description.random_weights
    assert 0.05 < np.abs(first).max() < 100
    assert error(first, second) > 0.01


def test_a_head_that_starts_at_zero_is_filled():
    from torchvision.models import VisionTransformer

    torch.manual_seed(0)
    module, images = VisionTransformer(16, 8, 1, 2, 8, 8).eval(), torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        assert not module(images).any()
        weights.calibrate(module, images)
        assert error(*module(images).numpy()) > 0.01


def test_seeded_weights_are_identified_by_architecture_and_seed(tmp_path):
    def identity(name, **entry):
        return Model(tmp_path, torchvision=name, **entry).description.identity

    first = identity("squeezenet1_1")
    assert identity("SqueezeNet1_1", inputs={"image": "batchx3x64x64"}) == first
    assert first not in (identity("squeezenet1_1", seed=1), identity("squeezenet1_0"))


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        ({"torchvision": "efficentnet_b4"}, "did you mean 'efficientnet_b4'"),
        ({"torchvision": "resnet18", "weights": "pretraind"}, "did you mean 'pretrained'"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(tmp_path, entry, says):
    with pytest.raises(InvalidError, match=says):
        Model(tmp_path, **entry)


@pytest.mark.parametrize("file", ["tuned.pt", "tuned.safetensors"])
def test_a_fine_tuned_checkpoint_is_loaded_untouched(tmp_path, file):
    from safetensors.torch import save_file
    from torchvision.models import squeezenet1_1

    tuned = squeezenet1_1(num_classes=7).eval()
    torch.save(
        {"epoch": 3, "model": torch.nn.DataParallel(tuned).state_dict()}, tmp_path / "tuned.pt"
    )
    save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    model = Model(tmp_path, torchvision="squeezenet1_1", weights=file, inputs={"x": "1x3x64x64"})
    feed = model.feed()
    assert not model.description.random_weights
    expected = tuned(torch.from_numpy(feed["x"])).detach()
    np.testing.assert_allclose(outputs(model, feed)["output"], expected, rtol=1e-5)


def test_pickled_or_ill_fitting_weights_are_refused(tmp_path):
    torch.save(torch.nn.Linear(4, 2), tmp_path / "whole.pt")
    torch.save(torch.nn.Linear(4, 3).state_dict(), tmp_path / "other.pt")
    for file, says in (("whole.pt", "never loaded"), ("other.pt", "does not fit")):
        with pytest.raises(InvalidError, match=says):
            factory(tmp_path, "def build(): return nn.Linear(4, 2)", weights=file)


def test_a_factorys_content_follows_whatever_it_reads(tmp_path):
    (tmp_path / "own_helper.py").write_text("WIDTH = 2")
    body = f"""import own_helper
def build():
    slope = float(open({str(tmp_path / "slope")!r}).read())
    return nn.Sequential(nn.Linear(4, 64), nn.LeakyReLU(slope))"""

    def described(slope, **entry):
        (tmp_path / "slope").write_text(slope)
        sys.modules.pop("own_helper", None)
        return factory(tmp_path, body, **entry).description

    first = described("0.1")
    assert [file.name for file in first.files] == ["net.py", "own_helper.py", "slope"]
    assert not first.needs_weights
    assert described("0.1").content == first.content
    assert first.content not in (described("0.2").content, described("0.1", seed=1).content)
    (tmp_path / "own_helper.py").write_text("WIDTH = 30")
    assert described("0.1").content != first.content


def test_a_factory_that_ignores_the_seed_gets_one_set_of_weights(tmp_path):
    model = factory(tmp_path, "def build(): torch.seed(); return nn.Linear(4, 2)")
    assert model.description.needs_weights


@pytest.mark.parametrize(
    ("names", "expected"), [("ab", 3), ("ba", -3), ("pq", 3), ("pb", 3), ("ac", 5 - 1 + 200)]
)
def test_inputs_go_by_name_where_it_matches_and_else_in_order(tmp_path, names, expected):
    inputs = {name: {"shape": [1], "value": v} for name, v in zip(names, (5, 2), strict=True)}
    model = factory(tmp_path, forward("a, b=1, *, c=0", "a - b + 100 * c"), inputs)
    assert outputs(model, model.feed())["output"] == expected


@pytest.mark.parametrize(
    ("names", "says"),
    [
        ("bp", "no parameter 'p'"),
        ("pa", "no parameter 'p'"),
        ("abc", "no parameter 'c'"),
        ("b", "needs 'a'"),
    ],
)
def test_inputs_that_do_not_fit_forward_are_refused(tmp_path, names, says):
    with pytest.raises(InvalidError, match=says):
        factory(tmp_path, forward("a, b=1", "a - b"), {name: [1] for name in names})


def test_a_factorys_token_ids_fit_its_embedding(tmp_path):
    shapes = {"ids": ["batch", "length"], "mask": ["batch", "length"]}
    model = Model(tmp_path, python=f"{EXAMPLES}:text_encoder", inputs=shapes)
    feed = model.feed(length=6)
    assert model.origins == {"ids": "uniform integers in [0, 1000)", "mask": "ones"}
    assert outputs(model, feed)["sentence"].shape == (2, 64)


def test_a_model_that_writes_to_its_input_gets_a_copy(tmp_path):
    model = factory(tmp_path, forward("x", "x.add_(1)"))
    feed = model.feed()
    call = modules.caller(modules.builder(model.description.recipe)(), model.description.recipe)
    np.testing.assert_array_equal(call(torch.from_numpy(feed["x"])), model.feed()["x"] + 1)
    assert feed["x"].max() < 1


def test_a_pt2_file_declares_its_own_inputs(tmp_path):
    class Lookup(torch.nn.Embedding):
        def forward(self, ids, *, gain):
            return super().forward(ids) * gain

    module = Lookup(11, 3)
    example = (torch.zeros(2, 5, dtype=torch.int64),), {"gain": torch.ones(3)}
    free = {"ids": {0: torch.export.Dim("batch")}, "gain": None}
    torch.export.save(
        torch.export.export(module, *example, dynamic_shapes=free), tmp_path / "m.pt2"
    )
    model = Model(tmp_path, pt2="m.pt2")
    assert [(i.name, i.dtype, i.shape, i.index_bound) for i in model.declared.values()] == [
        ("ids", "int64", [None, 5], 11),
        ("gain", "float32", [3], None),
    ]
    feed = model.feed(batch=4)
    expected = module.weight.detach().numpy()[feed["ids"]] * feed["gain"]
    np.testing.assert_array_equal(outputs(model, feed)["output"], expected)


@pytest.mark.parametrize("training", [True, False])
def test_a_pt2_file_saved_while_training_says_so(tmp_path, training):
    module = torch.nn.BatchNorm1d(4).train(training)
    torch.export.save(torch.export.export(module, (torch.ones(2, 4),)), tmp_path / "m.pt2")
    assert ("training mode" in "".join(Model(tmp_path, pt2="m.pt2").description.notes)) == training


@pytest.mark.parametrize(
    "key",
    ["{}.{}", "_orig_mod.{}.{}", "model._orig_mod.module.{}.{}", "module.model.{}._orig_mod.{}"],
)
def test_a_checkpoint_loads_whatever_wrapped_the_model(tmp_path, key):
    state = {key.format(0, "weight"): torch.ones(2, 4), key.format(0, "bias"): torch.ones(2)}
    state |= {"loss.weight": torch.ones(2)} if "model." in key else {}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    body = "def build(): return nn.Sequential(nn.Linear(4, 2))"
    model = factory(tmp_path, body, weights="last.ckpt")
    assert outputs(model, {"x": np.ones((1, 4), np.float32)})["output"].tolist() == [[5, 5]]


def test_keys_that_really_differ_are_shown_from_each_side(tmp_path):
    torch.save({f"module.head{n}.weight": torch.ones(1) for n in range(9)}, tmp_path / "w.pt")
    says = r"only the model has weight, bias; only the file has module.head0.weight, .* 6 more"
    with pytest.raises(InvalidError, match=says):
        factory(tmp_path, "def build(): return nn.Linear(4, 2)", weights="w.pt")


@pytest.mark.parametrize(
    "result",
    [
        "x, dataclasses.make_dataclass('D', ['a', 'b'])(-x, None)",
        "{'a': types.SimpleNamespace(b=[x]), 'c': collections.deque([-x]), 'name': 'text'}",
        "collections.namedtuple('N', 'a b')(x, {'b': -x}.values())",
    ],
)
def test_every_usual_container_is_opened(tmp_path, result):
    model = factory(tmp_path, "import collections, dataclasses, types\n" + forward("x", result))
    first, second = outputs(model, model.feed()).values()
    np.testing.assert_array_equal(first, -second)


@pytest.mark.parametrize(
    ("result", "kind"),
    [("x, torch.distributions.Normal(x, 1)", "Normal"), ("x.numpy()", "ndarray")],
)
def test_what_cannot_be_opened_is_refused_by_its_type(tmp_path, result, kind):
    with pytest.raises(InvalidError, match=f"returns a {kind}"):
        factory(tmp_path, forward("x", result))


@pytest.mark.parametrize(
    "result",
    [
        "nn.utils.rnn.pack_padded_sequence(x, n.cpu(), batch_first=True).data",
        "x * (torch.arange(x.shape[1])[None] < n[:, None])[..., None]",
    ],
)
def test_a_factorys_length_is_found_by_what_it_feeds(tmp_path, result):
    inputs = {"x": ["batch", "steps", 20], "n": ["batch"]}
    feed = factory(tmp_path, forward("x, n", result), inputs, dims={"steps": 6}).resolved_feed()
    assert (feed["n"].dtype, feed["n"].tolist()) == (np.int64, [6, 6])


def test_state_is_what_every_run_changes(tmp_path):
    body = """
class build(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.inner, self.table, self.seen = nn.Linear(4, 4), None, []
    def forward(self, x):
        self.table = torch.ones(4) if self.table is None else self.table
        self.total.data += 1
        self.seen.append(x)
        self.inner.calls = getattr(self.inner, "calls", 0) + 1
        return self.inner(x) * self.table + self.total * len(self.seen) * self.inner.calls
"""
    model = factory(tmp_path, body)
    assert set(model.description.recipe.state) == {"total", "seen", "inner.calls"}
    module, feed = Flattened(model.description.recipe), model.feed()
    for _ in range(3):
        np.testing.assert_array_equal(module.run(feed)[0][1], outputs(model, feed)["output"])
