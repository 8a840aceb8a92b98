"""fp16 as an accelerator computes it. A CPU hides its overflows, by computing in fp32."""

import numpy as np
import onnx
import pytest
from exporting import error, run_onnx
from onnx.reference import ReferenceEvaluator
from support import harness, onnx_model, write_matrix
from test_generation import llama, saved

from harness.protocol.runtime import Conversion
from harness.runtimes.ort.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the overflows
TOKENS = np.array([[5, 9, 33, 7, 21, 60]])


def in_fp16(path, folder, feed, generates=False):
    """Convert a file, and run it with NumPy, which rounds every result to its type."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    folder.mkdir()
    model = onnx.load(convert(Conversion(path, folder, "fp16", {}, [], generates=generates)).file)
    OnnxModel(model).topological_sort()
    weights = [t for t in model.graph.initializer if len(t.dims) == 2 and min(t.dims) > 1]
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in weights}
    types = {port.name: port.type.tensor_type.elem_type for port in model.graph.input}
    feed = {n: a.astype(onnx.helper.tensor_dtype_to_np_dtype(types[n])) for n, a in feed.items()}
    return ReferenceEvaluator(model).run(None, feed)[0]


GRAPHS = {
    "norm": """net (float[4,8] x) => (float[4,8] y) {
        h = MatMul(x, w)  square = Pow(h, two)  mean = ReduceMean(square, last)
        sum = Add(mean, small)  root = Sqrt(sum)  scale = Reciprocal(root)  y = Mul(h, scale)
    }""",
    "rotary": """net (int64[4,1] x) => (float[4,8] y) {
        position = Cast<to=1>(x)  angle = Mul(position, frequencies)  wave = Cos(angle)
        y = MatMul(wave, w)
    }""",
}


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("norm", np.full((4, 8), 500, np.float32)),
        ("rotary", np.int64([[1], [999], [2049], [4097]])),
    ],
)
def test_norms_and_rotary_angles_stay_in_fp32(tmp_path, name, x):
    random = np.random.default_rng(0)
    constants = {
        "norm": {"two": np.float32(2), "last": np.int64([-1]), "small": np.float32(1e-6)},
        "rotary": {"frequencies": random.random(8, np.float32)},
    }
    w = random.standard_normal((8, 8), np.float32)
    path = onnx_model(tmp_path / "m.onnx", GRAPHS[name], w=w, **constants[name])
    assert error(in_fp16(path, tmp_path / "out", {"x": x}), run_onnx(path, {"x": x})[0]) < 2e-3


def large_llama(folder):
    """Its activations exceed 256, as a trained one's do."""
    model = llama(folder).requires_grad_(False)
    model.model.embed_tokens.weight *= 2000
    model.save_pretrained(folder)
    return model


def large_t5(folder):
    """Its feed-forward layers give more than 65,504, as flan-t5's do."""
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = saved(folder, "T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)
    for name, weights in model.requires_grad_(False).named_parameters():
        weights *= 5e4 if name.endswith("wo.weight") else 0.3 if weights.dim() > 1 else 1
    model.save_pretrained(folder)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("make", "file"), [(large_llama, "model"), (large_t5, "encoder/model")])
def test_an_exported_language_model_survives_fp16(tmp_path, make, file):
    make(tmp_path / "net")
    entry = {
        "name": "net",
        "huggingface": "./net",
        "generate": {"prompt_tokens": 6, "new_tokens": 2},
    }
    done = harness("export", write_matrix(tmp_path, models=[entry]), "--out", tmp_path / "files")
    assert done.code == 0, done.stderr
    path, feed = tmp_path / f"files/net/{file}.onnx", {"input_ids": TOKENS}
    for port in onnx.load(path).graph.input[1:]:
        sizes = [axis.dim_value for axis in port.type.tensor_type.shape.dim]
        feed[port.name] = np.zeros([1, *sizes[1:]], np.float32)
    assert error(in_fp16(path, tmp_path / "out", feed, True), run_onnx(path, feed)[0]) < 1e-2


@pytest.mark.parametrize("floats", ["float16", "bfloat16"])
@pytest.mark.parametrize("make", [large_llama, large_t5])
def test_pytorch_keeps_in_fp32_what_transformers_does(tmp_path, make, floats):
    import torch

    from harness.formats.torch.placement import place

    model, floats = make(tmp_path), getattr(torch, floats)
    place(torch.nn.Sequential(model), "cpu", floats)  # wrapped, as for `aot`
    theirs = type(model).from_pretrained(tmp_path, dtype=floats)
    ours, theirs = ({**dict(m.named_buffers()), **m.state_dict()} for m in (model, theirs))
    assert {n: t.dtype for n, t in ours.items()} == {n: t.dtype for n, t in theirs.items()}
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
