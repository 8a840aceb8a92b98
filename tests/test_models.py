"""The kinds of trouble that users' models bring, on the real runtimes."""

import numpy as np
import onnx
import pytest
from support import harness, onnx_model, run_matrix, tiny_onnx

BOTH = ["ort-cpu", "openvino-cpu"]
RNG = np.random.default_rng(0)
W = RNG.standard_normal((4, 4), np.float32)
X_TO_Y = "m (float[batch,4] x) => (float[batch,4] y)"


def build(folder):
    def model(name, text, keys=None, **weights):
        return {"onnx": str(onnx_model(folder / f"{name}.onnx", text, **weights)), **(keys or {})}

    product = "{ y = MatMul(x, w) }"
    fixed = f"m (float[1,4] x) => (float[1,4] y) {product}"
    external = model("external", f"{X_TO_Y} {product}", w=W)
    onnx.save(
        onnx.load(external["onnx"]), external["onnx"],
        save_as_external_data=True, size_threshold=0, location="weights.bin",
    )  # fmt: skip
    two = {"batch_sizes": [2]}
    return [
        external,
        model(
            "tokens",
            "m (int64[batch,8] ids, float gain) => (float[batch,8,4] y)"
            "{ rows = Gather(w, ids)  y = Mul(rows, gain) }",
            two,
            w=W,
        ),
        model(
            "listed",
            f"m (float[batch,4] x, float[4,4] w) => (float[batch,4] y) {product}",
            two,
            w=W,
        ),
        model("fixed", fixed, two, w=W),
        model("overridden", fixed, {"inputs": {"x": ["batch", 4]}, **two}, w=W),
        model("baked", f"{X_TO_Y} {{ y = Reshape(x, to) }}", two, to=np.int64([1, 4])),
        model("det", "m (float[batch,2,2] x) => (float[batch] y) { y = Det(x) }", two),
        model("nan", f"{X_TO_Y} {{ y = Log(x) }}", {"inputs": {"x": {"range": [-2, -1]}}}),
        model(
            "empty",
            "m (float[1,4] x) => (int64[2,n] y) { never = Greater(x, big)  y = NonZero(never) }",
            big=np.float32(9),
        ),
        model(
            "wide",
            "m (int64[batch,4] x) => (int64[batch,4] y) { y = Add(x, x) }",
            {"inputs": {"x": {"range": [5 * 10**9, 6 * 10**9]}}},
        ),
        model(
            "half",
            "m (float16[batch,4] x, bool[batch,4] keep) => (float16[batch,4] y)"
            "{ h = MatMul(x, w)  y = Where(keep, h, x) }",
            w=W.astype(np.float16),
        ),
        model(
            "mixed",
            "m (float[batch,n] x) => (float[batch,n] y) { y = Tanh(x) }",
            {"data_shapes": [{"batch": 1, "n": 4, "weight": 3}, {"batch": 5, "n": 2}]},
        ),
        model(
            "huge",
            f"{X_TO_Y} {product}",
            {"inputs": {"x": ["batch", 2**30]}, "batch_sizes": [2**20]},
            w=W,
        ),
    ]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèles 模型")
    return run_matrix(folder, models=build(folder), targets=[*BOTH, "torch-cpu"])


@pytest.mark.slow
def test_a_folders_name_needs_no_locale(tmp_path):
    (folder := tmp_path / "modèles 模型").mkdir()
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": ""}
    done = run_matrix(
        folder, models=build(folder)[:1], targets=[*BOTH, "torch-cpu"], env=ascii_only
    )
    assert list(done.statuses.values()) == ["ok", "ok", "unsupported"]
    assert all(done.cell(target)["error"] < 1e-5 for target in BOTH)


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("model", ["external", "tokens", "listed", "overridden", "mixed"])
def test_right_with_no_help(grid, model, target):
    cell = grid.cell(target, model=model)
    assert cell["status"] == "ok", cell["reason"]
    assert cell["error"] < 1e-5


@pytest.mark.parametrize(
    ("model", "target", "status", "says"),
    [
        ("external", "torch-cpu", "unsupported", "PyTorch does not load ONNX files"),
        ("fixed", "ort-cpu", "unsupported", "shape: [batch, 4]"),
        ("baked", "ort-cpu", "failed", "Reshape"),
        ("baked", "openvino-cpu", "failed", "fixed batch size"),
        ("det", "openvino-cpu", "unsupported", "no operator Det"),
        ("huge", "ort-cpu", "out_of_memory", "the inputs alone need"),
    ],
)
def test_no_number_and_why(grid, model, target, status, says):
    cell = grid.cell(target, model=model)
    assert (cell["status"], cell["mean_ms"]) == (status, None)
    assert says in f"{cell['reason']} {cell['remedy']}"


@pytest.mark.parametrize(("model", "says"), [("nan", "NaN"), ("empty", "empty")])
def test_a_reference_that_proves_nothing_is_a_warning(grid, model, says):
    cell = grid.cell("ort-cpu", model=model)
    assert (cell["status"], cell["error"]) == ("ok", None)
    [warning] = [warning for warning in cell["warnings"] if warning["code"] == "unchecked_output"]
    assert says in warning["message"]


def test_openvinos_32_bit_addition_is_caught(grid):
    assert grid.cell("ort-cpu", model="wide")["error"] == 0
    wrong = grid.cell("openvino-cpu", model="wide")
    assert (wrong["status"], wrong["rank"], grid.code) == ("mismatch", None, 1)
    assert wrong["mean_ms"] > 0


@pytest.mark.parametrize("target", BOTH)
def test_an_fp16_file_keeps_its_label(grid, target):
    cell = grid.cell(target, model="half")
    assert (cell["status"], cell["actual"]["precision"]) == ("ok", "fp16")


def test_a_weighted_sequence_that_varies_the_batch(grid):
    cell = grid.cell("ort-cpu", model="mixed")
    common, rare = (shape["mean_ms"] for shape in cell["shapes"])
    assert cell["batch_size"] is None
    assert cell["mean_ms"] == pytest.approx((3 * common + rare) / 4)


@pytest.mark.slow
def test_maps_strings_and_a_model_that_never_ends(tmp_path):
    maps = onnx_model(
        tmp_path / "maps.onnx",
        "m (float[batch,2] x, string[batch] s) => (seq(map(int64,float)) y, string[batch] t)"
        "{ y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x)  t = Identity(s) }",
    )
    [cell] = run_matrix(tmp_path, models=[maps], targets=["ort-cpu"]).cells
    assert (cell["status"], cell["error"]) == ("ok", 0)
    endless = onnx_model(
        tmp_path / "endless.onnx",
        "m (float[1] x) => (float[1] y) { y = Loop(trips, yes, x) <body = step"
        "(int64 i, bool go, float[1] a) => (bool on, float[1] b)"
        "{ on = Identity(go)  b = Sin(a) }> }",
        trips=np.int64(2**50),
        yes=True,
    )
    [cell] = run_matrix(tmp_path, models=[endless], targets=["ort-cpu"], timeout=5).cells
    assert (cell["status"], cell["phase"]) == ("timeout", "first_run")


@pytest.mark.slow
def test_a_model_file_needs_no_yaml_and_its_saved_matrix_repeats_the_run(tmp_path):
    text = "m (float[batch,n,?] x) => (float[batch,n,?] y) { y = Tanh(x) }"
    model = onnx_model(tmp_path / "free.onnx", text)
    refused = harness("run", model, cwd=tmp_path)
    assert (refused.code, "--shape" in refused.stderr) == (2, True)
    assert not (tmp_path / "results").exists()

    # A torch that cannot be imported shows that none of the processes tries to.
    (tmp_path / "torch.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    flags = ["--shape", "x=batch,n,3", "--dim", "n=5", "-b", "2", "--trials", "1", "--runs", "2"]
    done = harness("run", model, *flags, cwd=tmp_path.parent, env={"PYTHONPATH": str(tmp_path)})
    [done.out] = (tmp_path.parent / "results").glob("*_free")
    assert (done.code, done.statuses["ort-cpu"], done.statuses["openvino-cpu"]) == (0, "ok", "ok")
    assert "torch-cpu" not in done.statuses
    assert not (tmp_path / "imported").exists()
    again = harness("run", done.out / "matrix.yaml", "--dry-run")
    assert again.stdout.splitlines()[1].split() == ["free", "2", "ort-cpu"]


def test_precisions_options_and_a_closed_loop(tmp_path):
    targets = [
        {"runtime": "ort", "precision": ["fp16", "int8"]},
        {"runtime": "ort", "options": {"optimization_level": "basic"}, "name": "basic"},
        {"runtime": "openvino", "precision": ["auto", "fp16", "bf16"]},
        {"runtime": ["ort", "openvino"], "concurrency": 2},
    ]
    done = run_matrix(
        tmp_path, models=[tiny_onnx(tmp_path)], targets=targets, duration=0.2, batch_sizes=4
    )
    assert set(done.statuses.values()) == {"ok"}
    assert done.cell("ort-cpu-int8")["actual"]["precision"] == "int8"
    assert done.cell("ort-cpu-int8")["error"] > 1e-4 > done.cell("basic")["error"]
    for precision in ("fp16", "bf16"):
        lowered = done.cell(f"openvino-cpu-{precision}")
        emulated = "emulated_precision" in [warning["code"] for warning in lowered["warnings"]]
        assert lowered["actual"]["precision"] == ("fp32" if emulated else precision)
    for name in ("ort-cpu-c2", "openvino-cpu-c2"):
        cell = done.cell(name)
        assert cell["items_per_s"] == pytest.approx(4 * cell["trials"][0]["requests_per_s"])
        assert cell["error"] < 1e-5


def test_a_misspelt_openvino_property_is_bad_input(tmp_path):
    target = {"runtime": "openvino", "options": {"NUM_STREAM": 2}}
    done = run_matrix(tmp_path, models=[tiny_onnx(tmp_path)], targets=[target])
    assert (done.code, done.out.exists()) == (2, False)
    assert "did you mean 'NUM_STREAMS'" in done.stderr
