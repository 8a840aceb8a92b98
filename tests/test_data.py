"""A model's `data`: scoring it, and deploying with it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from journals import Synthetic
from PIL import Image
from support import ROOT, answer_of, harness, onnx_model, require, run_matrix, tiny_onnx

import harness as api
from harness.quality.records import Check, Scores


@pytest.mark.parametrize(
    ("samples", "lost", "target", "words"),
    [
        (5000, 10, "a-cpu-int8", "In int8 it may lose up to 0.2 points of accuracy"),
        (300, 2, "b-cpu", "a-cpu-int8 is 3.0x faster, but it may lose up to"),
    ],
)
def test_only_a_proven_quality_is_recommended(tmp_path, samples, lost, target, words):
    def scores(changes):
        sums = {"reference": samples * 0.8, "lost": changes, "gained": changes}
        return Scores(metric="accuracy", samples=samples, changed=2 * changes, **sums)

    run = Synthetic()
    run.cell(
        "a-cpu-int8", 10, spec={"precision": "int8"}, scores=scores(lost), check=Check(error=0.1)
    )
    run.cell("b-cpu", 30, scores=scores(0))
    [found] = run.results().recommendations
    assert found.target == target
    assert words in found.reason
    assert ("samples could prove it within 1%" in " ".join(str(run.results()).split())) == (
        samples == 300
    )
    for flags, expected in (([], target), (["--max-drop", "5%"], "a-cpu-int8")):
        picked = harness("pick", run.write(tmp_path / str(len(flags))), "--json", *flags)
        assert json.loads(picked.stdout)["picks"][0]["target"] == expected


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A linear classifier, and labels that it gets right about two times in three."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    w, x = rng.standard_normal((16, 5), np.float32), rng.standard_normal((203, 16), np.float32)
    y = (x @ w + 2 * rng.standard_normal((203, 5))).argmax(1)
    np.savez_compressed(folder / "test.npz", x=x, y=y)
    text = "net (float[batch,16] x) => (float[batch,5] logits) { logits = MatMul(x, w) }"
    return (
        {"onnx": onnx_model(folder / "net.onnx", text, w=w), "data": folder / "test.npz"},
        x,
        w,
        y,
    )


def test_scores_equal_an_independent_count_and_the_script_predicts(classifier, tmp_path):
    model, x, w, y = classifier
    targets = ["ort-cpu", "openvino-cpu"]
    done = run_matrix(tmp_path, models=[model], targets=targets, batch_sizes=[1, 8])
    for cell in done.cells:
        quality = cell["quality"]
        assert (quality["samples"], quality["metric"], quality["changed"]) == (203, "accuracy", 0)
        assert quality["score"] == pytest.approx(((x @ w).argmax(1) == y).mean())
    assert "Quality on 203 samples" in done.stdout
    assert "Speed against quality" in (done.out / "report.html").read_text(encoding="utf-8")

    assert harness("pick", done.out, "--batch-size", 8, "--out", tmp_path / "deploy").code == 0
    np.save(tmp_path / "one.npy", x[7])
    command = [sys.executable, tmp_path / "deploy/run.py", tmp_path / "one.npy"]
    assert int(subprocess.check_output(command)) == (x[7] @ w).argmax()


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
def test_a_deployments_results_share_no_buffer_and_take_any_size(classifier, tmp_path, target):
    import runpy

    model, x, w, _ = classifier
    done = run_matrix(tmp_path, models=[model["onnx"]], targets=[target])
    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    infer = runpy.run_path(str(tmp_path / "deploy/run.py"))["load"]()()
    outputs = [infer({"x": rows})[0] for rows in (x[:1], x[1:2], x[2:5], x[5:8])]
    np.testing.assert_allclose(np.concatenate(outputs), x[:8] @ w, atol=1e-4)


@pytest.mark.extended
def test_a_native_host_scores_as_python_does(classifier, tmp_path):
    targets = [{"runtime": "openvino", "host": ["python", "cpp"]}]
    done = run_matrix(tmp_path, models=[classifier[0]], targets=targets, batch_sizes=[8])
    require(done.cell("openvino-cpu-cpp")["status"] != "unavailable", "needs a C++ compiler")
    assert done.cells[0]["quality"]["samples"] == 203
    assert done.cells[0]["quality"] == done.cells[1]["quality"]


def test_int8_is_calibrated_on_samples_that_are_not_scored(tmp_path):
    """Each sample has a peak in an input of its own, which int8 clips unless it has seen it.

    All have one in a last input too, which shows that a peak that was seen does get through.
    """
    peaks = np.float32(1 + 999 * np.hstack([np.eye(40), np.ones((40, 1))]))
    inputs = {f"x{number}": column[:, None] for number, column in enumerate(peaks.T)}
    np.savez(tmp_path / "peaks.npz", **inputs)
    declared = ", ".join(f"float[batch,1] {name}" for name in inputs)
    products = " ".join(f"{name}w = MatMul({name}, w)" for name in inputs)
    joined = f"y = Concat <axis = 1> ({', '.join(f'{name}w' for name in inputs)})"
    text = f"net ({declared}) => (float[batch,41] y) {{ {products} {joined} }}"
    file = onnx_model(tmp_path / "net.onnx", text, w=np.ones((1, 1), np.float32))
    (tmp_path / "m.py").write_text("def kept(outputs, label): return (outputs[0] > 500).sum() / 2")
    model = {"onnx": file, "data": {"file": "peaks.npz", "metric": "m.py:kept"}}
    targets = [{"runtime": "ort", "precision": ["fp32", "int8"]}]
    exact, lowered = run_matrix(tmp_path, models=[model], targets=targets).cells
    assert "int8 was calibrated on 8 of the given samples" in lowered["notes"]
    assert (exact["quality"]["samples"], exact["quality"]["score"]) == (32, 1)
    assert (lowered["quality"]["samples"], lowered["quality"]["score"]) == (32, 0.5)


def test_int8_that_too_few_samples_cannot_prove_is_not_recommended(classifier, tmp_path):
    targets = [{"runtime": "ort", "precision": ["fp32", "int8"]}]
    done = run_matrix(tmp_path, models=[classifier[0]], targets=targets)
    cell = done.cell("ort-cpu-int8")
    assert (cell["status"], cell["tolerance"], cell["quality"]["samples"]) == ("ok", None, 163)
    assert "int8 was calibrated on 40 of the given samples" in cell["notes"]
    assert cell["quality"]["verdict"] == "unproven"
    assert done.results["recommendations"][0]["target"] == "ort-cpu"  # too few to prove more


@pytest.mark.slow
def test_a_proven_loss_is_a_mismatch(tmp_path):
    """The classes differ by less than fp16 can tell, though the error is tiny."""
    text = "net (float[batch,2] x) => (float[batch,2] logits) { logits = MatMul(x, w) }"
    x = np.float32(1 + np.random.default_rng(0).uniform(0, 1e-4, (200, 2)))
    np.savez(tmp_path / "test.npz", x=x, y=x.argmax(1))
    file = onnx_model(tmp_path / "net.onnx", text, w=np.eye(2, dtype=np.float32))
    targets = [{"runtime": "ort", "precision": "int8"}]
    done = run_matrix(tmp_path, models=[{"onnx": file, "data": "test.npz"}], targets=targets)
    assert done.statuses == {"ort-cpu-int8": "mismatch"}
    assert "against the reference's 100.0%" in done.cells[0]["reason"]


@pytest.mark.slow
def test_tokens_a_function_of_ones_own_and_no_labels(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((30, 6, 3), np.float32), rng.integers(-1, 3, (30, 6))
    np.savez(tmp_path / "tokens.npz", x=x, y=y)
    np.savez(tmp_path / "bare.npz", x=x)
    (tmp_path / "m.py").write_text(
        "def near(outputs, label): return outputs[0].sum() > label.sum()"
    )
    text = "net (float[batch,6,3] x) => (float[batch,6,3] out) { out = Identity(x) }"
    file = onnx_model(tmp_path / "net.onnx", text)
    data = {
        "tokens": "tokens.npz",
        "own": {"file": "tokens.npz", "metric": "m.py:near"},
        "bare": "bare.npz",
    }
    models = [{"name": name, "onnx": file, "data": given} for name, given in data.items()]
    done = run_matrix(tmp_path, models=models, targets=["ort-cpu"], batch_sizes=[4])
    assert [(cell["quality"]["metric"], cell["quality"]["score"]) for cell in done.cells] == [
        ("accuracy", pytest.approx((x.argmax(2) == y)[y >= 0].mean())),
        ("near", pytest.approx((x.sum((1, 2)) > y.sum(1)).mean())),
        ("cosine", 1),
    ]


@pytest.mark.slow
def test_texts_are_timed_at_their_own_lengths_and_sounds_are_read(tmp_path):
    import soundfile

    (tmp_path / "p.py").write_text(
        "import numpy as np\n"
        "def letters(text): return np.float32([ord(letter) for letter in text])\n"
        "def sound(samples, rate): return samples[:: rate // 100]\n"
    )
    (tmp_path / "a.csv").write_text("\n".join(["text", *("x" * n for n in range(1, 41))]))
    soundfile.write(tmp_path / "a.wav", np.full((800, 2), 0.5), 8000)
    (tmp_path / "b.csv").write_text("path\na.wav\n")
    text = "net (float[batch,n] x) => (float[batch,n] embedding) { embedding = Sqrt(x) }"
    file = onnx_model(tmp_path / "net.onnx", text)
    models = [
        {"name": name, "onnx": file, "data": {"file": table, "preprocessor": f"p.py:{name}"}}
        for name, table in (("letters", "a.csv"), ("sound", "b.csv"))
    ]
    done = run_matrix(tmp_path, models=models, targets=["openvino-cpu"])
    letters, sound = done.cells
    shapes = [(shape["dims"]["n"], shape["weight"]) for shape in letters["shapes"]]
    assert shapes == [(5, 10), (15, 10), (25, 10), (35, 10)]
    assert (letters["quality"]["samples"], sound["output_shapes"]) == (40, [[1, 10]])


def test_an_array_for_every_request_is_a_constant_and_arrays_come_from_python(tmp_path):
    text = """net (float[batch,4] x, float[4] scales) => (float[batch,4] logits) {
        logits = Mul(x, scales) }"""
    file, scales = onnx_model(tmp_path / "net.onnx", text), np.float32([1, -1, 3, 0.1])
    x = np.random.default_rng(0).standard_normal((50, 4), np.float32)
    data = {"x": x, "scales": scales, "label": (x * scales).argmax(1)}
    keys = {"targets": "ort-cpu", "trials": 1, "runs": 2}
    results = api.measure_model(file, tmp_path / "out", data=data, batch_sizes=[3], **keys)
    assert (results.cell().quality.task, results.cell().quality.score) == ("classification", 1)
    assert harness("pick", tmp_path / "out", "--out", tmp_path / "deploy").code == 0
    np.save(tmp_path / "one.npy", x[0])
    printed = json.loads(answer_of(tmp_path / "deploy", "--json", tmp_path / "one.npy"))
    assert (
        printed["answer"]
        == data["label"][0]
        == int(max(printed["scores"], key=printed["scores"].get))
    )
    assert sum(printed["scores"].values()) == pytest.approx(1)
    [workload] = api.measure_model(file, **keys).workloads
    assert any(
        "scales: it may be a setting, and its values are random" in n for n in workload.notes
    )


@pytest.mark.slow
def test_an_unknown_task_is_said_and_deployed_raw_until_it_is_given(tmp_path):
    text = "net (float[batch,3] x) => (float[batch,3] y) { y = Identity(x) }"
    file, x = onnx_model(tmp_path / "net.onnx", text), np.float32([[3, -1, 2], [-1, 5, 0]])
    np.savez(tmp_path / "x.npz", x=x)
    np.save(tmp_path / "one.npy", x[0])
    for flags, task, answer in (
        ([], "unknown", [3, -1, 2]),
        (["--task", "multi-label"], "multi_label", [0, 2]),
    ):
        out, few = tmp_path / task, ["-t", "ort-cpu", "--trials", 1, "--runs", 2]
        done = harness("run", file, "--data", tmp_path / "x.npz", *few, *flags, "--out", out)
        assert f"the task is {task}" in " ".join(done.stdout.split())
        assert harness("pick", out, "--out", out / "deploy").code == 0
        assert (
            json.loads(answer_of(out / "deploy", "--json", tmp_path / "one.npy"))["answer"]
            == answer
        )


def test_an_output_that_a_stated_task_does_not_read_only_warns(tmp_path):
    normal = np.random.default_rng(0).standard_normal
    w, a, b = (normal(shape, np.float32) for shape in ((16, 4), (16, 32), (32, 4)))
    a[:, 0], b[0] = a[:, 0] * 3000, 0
    text = """net (float[batch,16] x) => (float[batch,4] logits, float[batch,4] extra) {
        logits = MatMul(x, w)  h = MatMul(x, a)  extra = MatMul(h, b) }"""
    file, x = onnx_model(tmp_path / "net.onnx", text, w=w, a=a, b=b), normal((60, 16), np.float32)
    keys = {"targets": [{"runtime": "ort", "precision": "int8"}], "trials": 1, "runs": 2}
    cell = api.measure_model(
        file, data=(x, (x @ w).argmax(1)), task="classification", **keys
    ).cell()
    assert cell.status == "ok"
    assert any(w.code == "unread_output" and "output extra" in w.message for w in cell.warnings)


def test_a_yolo_export_is_scored_on_its_labels_and_answers_in_the_pictures_pixels(tmp_path):
    """Whatever it sees, it finds two overlapping cats and a dog in its 64 x 64 input."""
    import onnx

    anchors = np.zeros((1, 6, 9), np.float32)
    anchors[0, :, :3] = np.transpose(
        [[16, 32, 16, 16, 0.9, 0], [17, 32, 16, 16, 0.8, 0], [48, 32, 8, 8, 0, 0.6]]
    )
    text = """yolo (float[1,3,64,64] images) => (float[1,6,9] output0) {
        m = ReduceMean <keepdims = 0> (images)  z = Mul(m, tiny)  output0 = Add(anchors, z) }"""
    file = onnx_model(tmp_path / "yolo.onnx", text, anchors=anchors, tiny=np.float32(1e-6))
    model = onnx.load(file)
    onnx.helper.set_model_props(
        model, {"task": "detect", "names": "{0: 'cat', 1: 'dog'}", "imgsz": "[64, 64]"}
    )
    onnx.save(model, file)
    for folder in ("images/val", "images/train", "labels/val"):
        (tmp_path / "pets" / folder).mkdir(parents=True)
    (tmp_path / "pets/data.yaml").write_text("names: [dog, cat]")  # not the model's order
    Image.new("RGB", (256, 128)).save(picture := tmp_path / "pets/images/val/a.png")
    (tmp_path / "pets/labels/val/a.txt").write_text("1 0.25 0.5 0.25 0.5\n0 0.1 0.1 0.1 0.1\n")
    done = run_matrix(tmp_path, models=[{"onnx": file, "data": "pets"}], targets=["ort-cpu"])
    assert done.code == 0, done.stdout + done.stderr
    quality = done.cells[0]["quality"]
    assert (quality["task"], quality["metric"], quality["score"]) == ("detection", "map", 0.5)
    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    cat, dog = json.loads(answer_of(tmp_path / "deploy", "--json", picture))["answer"]
    assert (cat["label"], cat["box"], dog["label"]) == ("cat", [32, 32, 96, 96], "dog")


def test_a_fault_in_the_data_is_found_before_the_model_is_loaded(tmp_path):
    (tmp_path / "net.py").write_text("raise SystemExit('the model was loaded')")
    (tmp_path / "a.csv").write_text("text,label\ngood,1\n,0\n")
    model = {"python": "net.py:build", "inputs": {"x": ["batch", 8]}, "data": "a.csv"}
    done = run_matrix(tmp_path, models=[model], targets=["torch-cpu"])
    assert (done.code, "a.csv, row 3 has no text" in done.stderr) == (2, True)


def test_a_converted_classifier_answers_its_own_class_values(tmp_path):
    """They are 1, 2 and 3 here, as scikit-learn's converter keeps them."""
    import onnx

    node = onnx.helper.make_node(
        "LinearClassifier", ["x"], ["label", "probabilities"], domain="ai.onnx.ml",
        classlabels_ints=[1, 2, 3], coefficients=np.eye(3).ravel().tolist(), intercepts=[0.0] * 3,
    )  # fmt: skip
    ports = [("x", 1, [None, 3]), ("label", 7, [None]), ("probabilities", 1, [None, 3])]
    first, *outputs = (onnx.helper.make_tensor_value_info(*port) for port in ports)
    graph = onnx.helper.make_graph([node], "net", [first], outputs)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in (("", 17), ("ai.onnx.ml", 1))]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx"
    )
    x = np.eye(3, dtype=np.float32)[:2]
    np.savez(tmp_path / "labelled.npz", x=x, y=[1, 1])
    np.savez(tmp_path / "bare.npz", x=x)
    models = [{"name": n, "onnx": "m.onnx", "data": f"{n}.npz"} for n in ("labelled", "bare")]
    done = run_matrix(tmp_path, models=models, targets=["ort-cpu"])
    assert [cell["quality"]["score"] for cell in done.cells] == [0.5, 1]
    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    np.save(tmp_path / "one.npy", x[1])
    assert answer_of(tmp_path / "deploy/bare", tmp_path / "one.npy") == "2\n"


def test_an_ort_file_runs_on_onnx_runtime(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "net.ort")
    onnxruntime.InferenceSession(tiny_onnx(tmp_path), options, ["CPUExecutionProvider"])
    targets = [{"runtime": "ort", "precision": ["fp32", "int8"]}, "openvino-cpu"]
    done = run_matrix(tmp_path, models=["net.ort"], targets=targets)
    assert [*done.statuses.values()] == ["ok", "unsupported", "unsupported"]
    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    assert answer_of(tmp_path / "deploy").split()[1] == "ms"


def test_an_unreadable_picture_is_named_before_anything_is_measured(classifier, tmp_path):
    (tmp_path / "photos/cat").mkdir(parents=True)
    (tmp_path / "photos/cat/cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "p.py").write_text("def same(picture): return picture")
    model = classifier[0] | {"data": {"file": "photos", "preprocessor": "p.py:same"}}
    done = run_matrix(tmp_path, models=[model], targets=["ort-cpu"])
    assert (done.code, done.out.exists()) == (2, False)
    assert "cat/cut.png: cannot read cut.png as image" in done.stderr


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b4", "timm:resnet18.a1_in1k"])
def test_pictures_are_transformed_as_the_models_library_does(name):
    import torchvision

    from harness.data.media.image import preprocessor
    from harness.sources import preprocessors

    if name.startswith("timm:"):
        timm = pytest.importorskip("timm")
        config = timm.get_pretrained_cfg(name[5:]).to_dict()
        plan = preprocessors._timm({"pretrained_cfg": config}, [])
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    else:
        plan = preprocessors._torchvision(name, {}, None, [])
        theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    ours = preprocessor(plan.kind, None, **plan.settings)
    for size in ((301, 417), (500, 333), (64, 48)):
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
        np.testing.assert_allclose(ours(picture), theirs(picture).numpy(), atol=1e-5)


@pytest.mark.extended
def test_the_sentiment_model_from_its_sentences_to_a_new_environment(tmp_path):
    import csv
    from importlib.util import find_spec

    require(find_spec("transformers"), "needs the huggingface extra")
    import transformers

    flags = "--only", "ort-*", "--trials", 1, "--runs", 2, "--out", tmp_path / "out"
    done = harness("run", ROOT / "configs/accuracy.yaml", *flags)
    done.out = tmp_path / "out"
    require("cannot download" not in done.stdout, "needs the Hugging Face hub")
    assert done.code == 0, done.stdout + done.stderr
    assert done.cell("ort-cpu-int8")["quality"]["samples"] == 64  # dynamic int8 needs none

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    with (ROOT / "configs/reviews.csv").open() as file:
        rows = list(csv.DictReader(file))
    theirs = [
        answer["label"] for answer in transformers.pipeline(model=name)([r["text"] for r in rows])
    ]
    assert harness("pick", done.out, "--out", tmp_path / "deploy").code == 0
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    install = [*uv, "pip", "install", "--python", python, "-r", "requirements.txt"]
    subprocess.run(install, cwd=tmp_path / "deploy", check=True)
    printed = subprocess.check_output([python, tmp_path / "deploy/run.py", "I loved it"], text=True)
    assert printed == "POSITIVE\n"
    script = "import run, sys; print(*map(run.load_predictor(), sys.argv[1:]))"
    command = [python, "-c", script, *(row["text"] for row in rows)]
    assert subprocess.check_output(command, cwd=tmp_path / "deploy", text=True).split() == theirs


NOTEBOOK = """
import harness, numpy, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(4, 3), torch.nn.Dropout()

    def forward(self, x, gain):
        return self.drop(self.layer(x)) * gain

net = Net()
example = torch.ones(2, 4), numpy.ones((2, 1))
results = harness.measure_model(net, "out", example_inputs=example, targets="torch-cpu", trials=1)
assert net.training
assert "torch-cpu" in results._repr_html_()
found = harness.pick(results)
print(found.model, found.batch_size, found.target, results.cells[0].error)
print(harness.pick("out", max_latency="1ns"))
"""


@pytest.mark.slow
def test_a_module_from_a_notebook(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, text=True)
    assert printed.split() == ["Net", "2", "torch-cpu", "0.0", "None"]


@pytest.mark.slow
def test_a_class_takes_args_and_its_inputs_from_the_data(classifier, tmp_path):
    (tmp_path / "net.py").write_text("from torch.nn import Linear as Net")
    model = {"python": "net.py:Net", "args": {"in_features": 16, "out_features": 5}}
    done = run_matrix(
        tmp_path, models=[model | {"data": classifier[0]["data"]}], targets="torch-cpu"
    )
    assert (done.cells[0]["output_shapes"], done.cells[0]["quality"]["samples"]) == ([[1, 5]], 203)


def test_the_apis_errors_name_its_arguments():
    from harness import BadInputError, measure, measure_model

    with pytest.raises(BadInputError, match=r"^batch_sizes: expected"):
        measure({"models": ["resnet18"]}, batch_sizes=["many"])
    with pytest.raises(BadInputError, match=r"^example_inputs: they go with a module"):
        measure_model("resnet18", example_inputs=(1,))


@pytest.mark.slow
def test_what_could_pass_for_a_score_is_refused_or_told(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 4), np.float32)
    one = "net (float[batch,4] x) => (float[batch,1] y) { s = ReduceMax(x, last)  y = Sigmoid(s) }"
    same = "net (float[batch,4] x) => (float[batch,4] y) { y = Identity(x) }"
    single = onnx_model(tmp_path / "one.onnx", one, last=np.array([1]))
    four = onnx_model(tmp_path / "four.onnx", same)
    arrays = {
        "no labels": (single, {"x": x}),
        "binary": (single, {"x": x, "y": x.max(1) > 0}),
        "chance": (four, {"x": x, "y": x.argmin(1)}),
        "repeated": (four, {"x": np.tile(x[:3], (100, 1)), "y_true": np.zeros(300)}),
        "unknown": (single, {"x": x, "y": np.arange(60)}),
    }
    models = []
    for name, (file, content) in arrays.items():
        np.savez(tmp_path / f"{name}.npz", **content)
        models.append({"name": name, "onnx": file, "data": f"{name}.npz"})
    for name in ("cat", "dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("L", (4, 1)).save(tmp_path / "photos" / name / "a.png")
    (tmp_path / "p.py").write_text("import numpy\ndef row(image): return numpy.float32(image)[0]")
    models.append(
        {"name": "folders", "onnx": four, "data": {"file": "photos", "preprocessor": "p.py:row"}}
    )
    done = run_matrix(tmp_path, models=models, targets=["ort-cpu"])
    cells = {cell["model"]: cell for cell in done.cells}
    notes = {
        workload["model"]: " ".join(workload["notes"]) for workload in done.results["workloads"]
    }
    assert (cells["no labels"]["quality"], cells["binary"]["quality"]["score"]) == (None, 1)
    assert "quality was not measured" in notes["no labels"]
    assert "hardly better than chance" in notes["chance"]
    assert "no `label` was found" in notes["repeated"]
    assert cells["repeated"]["quality"]["drop_interval"][1] > 0.5
    assert "row 59: unknown label 59" in cells["unknown"]["reason"]
    assert "4 classes and no names for them, so 2 folders" in cells["folders"]["reason"]
