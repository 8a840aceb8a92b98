"""A model's `data`: reading it as people save it, scoring it, and deploying with it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from journals import Synthetic
from PIL import Image
from support import ROOT, harness, onnx_model, require, run_matrix

from harness.data.labels import Labels
from harness.data.samples import samples_of
from harness.matrix.models import DataSpec
from harness.protocol.failures import InvalidError
from harness.quality.records import Check, Scores

CLEAN = 'text,label\n"good, very\ngood",positive\nbad; é,negative\n'
EXPECTED = [(("good, very\ngood",), 1), (("bad; é",), 0)]


def read(path, **keys):
    samples = samples_of(DataSpec(file=path, **keys), [], path.parent)
    labels = Labels([["NEGATIVE"], ["POSITIVE"]], samples.folders)
    return [(sample.values(), int(labels.number(sample))) for sample in samples.stream]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", '\nSentence; Label ;\n"good, very\ngood";Positive;\n;;\n"bad; é";0;\n'),
        ("a.csv", 'sep=;\ntext;label\n"good, very\ngood";1.0\n"bad; é";0,0'),
        ("a.tsv", 'id\ttext\tlabel\n1\t"good, very\ngood"\t1\n2\tbad; é\t0\n'),
        (
            "a.jsonl",
            '{"text": "good, very\\ngood", "label": 1}\n\n{"label": false, "Text": "bad; é"}',
        ),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == EXPECTED


def test_parquet_and_a_tsv_with_bare_quotes(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"text": [sample[0][0] for sample in EXPECTED], "label": [1, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED
    (tmp_path / "a.tsv").write_text('text\tlabel\n"so" good\t1\n')
    assert read(tmp_path / "a.tsv") == [(('"so" good',), 1)]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (b"text,label\na,1\nb,postive\n", {}, "row 3: unknown label 'postive'.*POSITIVE"),
        (b"text,label\na,2\n", {}, "row 2: unknown label '2'; expected a number from 0 to 1"),
        (b"text,label\na, b,1\n", {}, "row 2 has 3 values under 2 columns"),
        (b"text,label\na,\n", {}, "row 2 has no label"),
        (b'text,label\n"a,1\nb,0\n', {}, "row 2: a quote is out of place"),
        (b"text,label\na,1\n", {"text": "txt"}, "has no 'txt'; did you mean 'text'"),
        (b"words,label\na,1\n", {}, "name the column"),
        (b"image,label\ngone.png,1\n", {}, "row 2: no such file: gone.png"),
        (b"text,label\n", {}, "no rows"),
    ],
)
def test_what_is_wrong_is_named_with_its_row(tmp_path, content, keys, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InvalidError, match=message):
        read(tmp_path / "a.csv", **keys)


@pytest.mark.parametrize(
    ("samples", "lost", "target", "words"),
    [
        (5000, 10, "a-cpu-int8", "in int8 it may lose up to 0.2 points of accuracy"),
        (300, 2, "b-cpu", "a-cpu-int8 is 3.0x faster, but it may lose up to"),
        (300, 2, "b-cpu", "samples could prove it within 1%"),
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

    from harness.data.preprocessing import preprocessor
    from harness.sources import preprocessors

    if name.startswith("timm:"):
        timm = pytest.importorskip("timm")
        config = timm.get_pretrained_cfg(name[5:]).to_dict()
        plan = preprocessors._timm({"pretrained_cfg": config}, [])
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    else:
        plan = preprocessors._torchvision(name, {}, None, [])
        theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    ours = preprocessor(plan.kind, plan.takes, plan.settings, None)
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
