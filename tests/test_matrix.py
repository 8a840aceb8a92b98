"""Reading a matrix: every usual spelling gives the clean one's result, and errors say where."""

import json
import math
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, harness

from harness.errors import BadInputError
from harness.matrix import limits
from harness.matrix.reading import load_matrix
from harness.matrix.saving import as_data, as_yaml
from harness.matrix.schema import json_schema
from harness.registry import DEFAULT_TARGETS

CLEAN = """\
models:
  - name: modèle
    onnx: sub folder/модель.onnx
    tolerance: 0.001
    inputs:
      x: {shape: [batch, 3, 224, 224]}
batch_sizes: [4]
targets:
  - torch-cpu
  - ort-directml:1
  - {runtime: openvino, device: cpu, precision: fp16}
exclude:
  - {runtime: torch, batch_size: 4}
runs: 30
"""
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.fixture
def read(tmp_path):
    (tmp_path / "sub folder").mkdir()
    (tmp_path / "sub folder/модель.onnx").touch()

    def read(content, **options):
        path = tmp_path / "m.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_matrix(path, **options)

    return read


def meaning(matrix):
    data = as_data(matrix, str)
    data["exclude"] = [matrix.why_skipped(m.label, n, t) for m, n, t in matrix.cells()]
    return data


def labels(matrix):
    return [target.label for target in matrix.targets]


def problems(read, content, **options):
    with pytest.raises(BadInputError) as caught:
        read(content, **options)
    return [problem.partition("m.yaml")[2] or problem for problem in caught.value.problems]


def test_the_clean_matrix_means_what_it_says(read, tmp_path):
    matrix = read(CLEAN)
    assert labels(matrix) == ["torch-cpu", "ort-directml:1", "openvino-cpu-fp16"]
    assert matrix.models[0].onnx == tmp_path / "sub folder/модель.onnx"
    assert matrix.models[0].inputs["x"].shape == ["batch", 3, 224, 224]
    assert meaning(matrix)["exclude"] == ["excluded by the matrix", None, None]
    assert (matrix.settings.runs, matrix.settings.average_last) == (30, 10)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\xa0\xa0"),
        f"---\n{CLEAN}...\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"1e-3"').replace("30", "'30'").replace("[4]", '["4"]'),
        CLEAN.replace("30", "030"),
        CLEAN.replace("[4]", "4").replace("  - {runtime: torch", "  {runtime: torch"),
        CLEAN.replace("torch-cpu", "Torch-CPU").replace("fp16", "FP16"),
        CLEAN.replace("torch", "pytorch").replace("ort-directml", "onnxruntime-dml"),
        CLEAN.replace("openvino", "ov").replace("fp16", "float16"),
        CLEAN.replace("[batch, 3, 224, 224]", "batchx3x224x224"),
        CLEAN.replace("{shape: [batch, 3, 224, 224]}", "'batch, 3, 224, 224'"),
        CLEAN.replace("sub folder/", ".\\sub folder\\"),
        "x-base: &base {runtime: openvino, precision: int8}\n"
        + CLEAN.replace("{runtime: openvino,", "{<<: *base,"),
    ],
    ids=range(18),
)
def test_spellings_give_the_same_matrix(read, variant):
    assert meaning(read(variant)) == meaning(read(CLEAN))


def test_home_is_expanded_and_never_saved(read, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "sub folder"))
    matrix = read(CLEAN.replace("sub folder/", "~/"))
    assert meaning(matrix) == meaning(read(CLEAN))
    assert "~/модель.onnx" in as_yaml(matrix, tmp_path / "results")


def test_a_saved_matrix_reads_back_the_same(read, tmp_path):
    matrix = read(CLEAN.replace("precision: fp16", "threads: [1, 2], options: {hint: latency}"))
    saved = as_yaml(matrix, tmp_path)
    assert str(tmp_path) not in saved
    assert meaning(read(saved)) == meaning(matrix)


def test_credentials_of_an_index_are_never_saved(read, tmp_path):
    target = "{runtime: ort, packages: onnxruntime, index: 'https://me:secret@example.org/simple'}"
    saved = as_yaml(read(f"models: resnet18\ntargets: [{target}]"), tmp_path)
    assert "https://example.org/simple" in saved


def test_defaults(read):
    matrix = read("models: resnet18")
    assert labels(matrix) == list(DEFAULT_TARGETS)
    assert [size for _, size, _ in matrix.cells()] == [1] * 8
    assert matrix.settings.trials == "auto"
    assert read("models: resnet18\nruns: 6").settings.average_last == 3


def test_lists_are_axes(read):
    matrix = read("""
        models: [{name: m, torchvision: resnet18, dims: {h: [8, 16], w: 4}}]
        targets:
          - {runtime: ort, precision: [fp32, int8], threads: [1, 2]}
          - {runtime: torch, options: {torch.compile: [false, true]}}
          - {name: mine, runtime: openvino, threads: 1, options: {streams: [1, 2]}}
    """)
    assert [(m.label, m.sizes) for m in matrix.models] == [
        ("m[h=8]", {"h": 8, "w": 4}),
        ("m[h=16]", {"h": 16, "w": 4}),
    ]
    assert labels(matrix) == [
        "ort-cpu-t1",
        "ort-cpu-t2",
        "ort-cpu-int8-t1",
        "ort-cpu-int8-t2",
        "torch-cpu",
        "torch-cpu-compile",
        "mine-num_streams=1",
        "mine-num_streams=2",
    ]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("batch_size: [1]", ":2: batch_size: unknown key; did you mean 'batch_sizes'?"),
        (
            "targets:\n- ort-cpu\n- ort-cdua",
            ":4: targets[1]: unknown target 'ort-cdua'; did you mean 'ort-cuda'?",
        ),
        (
            "targets: {runtime: openvino, device: cuda}",
            ":2: targets.device: OpenVINO has no device 'cuda'",
        ),
        (
            "targets: [{runtime: ort, thread: 2}]",
            ":2: targets[0].thread: unknown key; did you mean 'threads'?",
        ),
        ("targets: [{runtime: torch, host: cpp}]", ":2: targets[0].host: PyTorch has no cpp host"),
        (
            "targets: [{runtime: torch, options: {channel_last: true}}]",
            "did you mean 'channels_last'?",
        ),
        (
            "targets: [{runtime: ort, options: {session.intra_op.allow_spining: 0}}]",
            "'session.intra_op.allow_spinning'?",
        ),
        (
            "targets: [{runtime: ov, options: {inference_precision_hint: bf16}}]",
            "with the target's `precision`",
        ),
        ("targets: [{runtime: ort, precision: []}]", "an empty list gives no target"),
        ("targets: [ort-cpu, onnxruntime-CPU]", ":2: targets[1]: two targets are named ort-cpu"),
        ("targets: []", ":2: targets: expected at least one"),
        ("runs: 5\naverage_last: 6", ":3: average_last: 6 is more than the 5 `runs`"),
        ("runs: 5\nruns: 6", ":3: runs: repeats line 2"),
        ("runs:", ":2: runs: has no value"),
        ("```", ":2: a Markdown fence"),
        ("runs: true", ":2: runs: expected a number"),
        ("runs: 2.5", ":2: runs: expected integer, not '2.5'"),
        ("runs: 1000001", ":2: runs: expected less than or equal to 1000000"),
        ("timeout: .nan", ":2: timeout: expected number"),
        ("trials: 0", ":2: trials: expected auto or a number"),
        ("batch_sizes: [1, 0]", ":2: batch_sizes[1]: expected greater than or equal to 1"),
        ("batch_sizes: 1,024", ":2: batch_sizes: expected integer"),
        ("targets:\n\t- ort-cpu", ":3: a tab; YAML is indented with spaces"),
        ('x-a: "C:\\models\\a.onnx"', ":2: a backslash inside double quotes"),
        ("runs: !!python/object/apply:os.getpid []", ":2: tags such as"),
        (
            "exclude: [{devices: cpu}]",
            ":2: exclude[0].devices: unknown key; did you mean 'device'?",
        ),
        ("exclude: [{model: resnet81}]", "'resnet81' matches none; did you mean 'resnet18'?"),
        ("exclude: [{model: '*'}]", ":2: exclude: every cell is excluded"),
        ("---\nmodels: [vgg11]", ":3: a second document"),
    ],
)
def test_a_problem_names_its_line_and_the_fix(read, rest, expected):
    [problem] = problems(read, f"models: [resnet18]\n{rest}")
    assert expected in problem


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            "{onnx: 'sub folder/модел.onnx'}",
            "no such file: sub folder/модел.onnx; did you mean 'модель.onnx'?",
        ),
        ("{torchvision: vgg11, timm: vgg11}", "exactly one source"),
        ("{python: m.yaml}", "expected file.py:function"),
        ("{python: 'm.yaml:build'}", "a factory needs its inputs' shapes"),
        ("model.pth", ".tflite, .pt2 file; for another source"),
        (
            "{name: a, inputs: {x: {shap: [1]}}}",
            "inputs.x.shap: unknown key; did you mean 'shape'?",
        ),
        ("{name: a, inputs: {x: {shape: [-1, 3]}}}", "or a name such as batch, not '-1'"),
        ("{name: a, inputs: {x: {range: [3, 3]}}}", "low below high"),
        ("{name: a, inputs: {x: {shape: [100000, 100000, 100000]}}}", "a tensor may hold at most"),
        ("{name: a, data_shapes: [{n: 1}, {m: 2}]}", "every group must size the same axes"),
        ("vgg11, {name: VGG11, timm: vgg11}", "two models are named VGG11"),
    ],
)
def test_problems_of_a_model(read, model, expected):
    [problem] = problems(read, f"models: [{model}]")
    assert problem.startswith(":1: models[")
    assert expected in problem


def test_all_problems_come_at_once_in_line_order(read):
    content = "targets: [ort-cpuu]\nmodels: [{onnx: no.onnx}]\nrun: 1\nmode: fast\naverage_last: 99"
    assert [problem[:3] for problem in problems(read, content)] == [f":{n}:" for n in range(1, 6)]


@pytest.mark.parametrize(
    "content",
    [b"", b"# nothing", b"- a", b"\x80\x02\xff", b"\0\0", b"{", b"[" * 100_000],
    ids=range(7),
)
def test_what_is_no_matrix_is_refused(read, content):
    assert len(problems(read, content)) == 1


def test_flags_replace_keys_and_are_named_in_errors(read):
    assert read(CLEAN, settings={"trials": "4"}).settings.trials == 4
    assert problems(read, CLEAN, settings={"trials": "x"})[0].startswith("--trials: expected auto")
    assert "--only leaves no cell" in problems(read, CLEAN, only=["ort-cuda"])[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("#" * (limits.FILE_BYTES + 1), "at most 2 MB"),
        ("models: " + "[" * 40 + "]" * 40, "nested more than 32 deep"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "with aliases expanded",
        ),
        ("models: &a [*a]", "no finished anchor"),
        (f"models: [vgg11]\nbatch_sizes: {list(range(1, 9000))}", "the limit is 50,000"),
        (
            f"models: a\ntargets: {{runtime: ov, threads: &n {[*range(1, 999)]}, concurrency: *n}}",
            "the limit is 50,000",
        ),
    ],
    ids=["size", "nesting", "aliases", "cycle", "cells", "axes"],
)
def test_limits(read, content, expected):
    assert expected in problems(read, content)[-1]


def some(values):
    return st.lists(st.sampled_from(values), min_size=1, unique=True)


@given(
    some(["a", "b", "c"]),
    some([1, 2, 8]),
    some(["torch", "ort", "openvino"]),
    some(["fp32", "fp16", "int8"]),
    some([1, 2, 4]),
)
def test_expansion_gives_each_combination_once(models, sizes, runtimes, precisions, threads):
    matrix = load_matrix(
        {
            "models": [*models, "kept"],
            "batch_sizes": sizes,
            "targets": {"runtime": runtimes, "precision": precisions, "threads": threads},
            "exclude": {"model": models[0], "batch_size": sizes[0]},
        }
    )
    cells = [(model.label, size, target) for model, size, target in matrix.cells()]
    targets = math.prod(map(len, (runtimes, precisions, threads)))
    assert len({(model, size, target.label) for model, size, target in cells}) == len(cells)
    assert len(cells) == (len(models) + 1) * len(sizes) * targets
    skipped = [cell[:2] for cell in cells if matrix.why_skipped(*cell)]
    assert skipped == [(models[0], sizes[0])] * targets


def test_the_main_matrix():
    matrix = load_matrix(ROOT / "configs/matrix.yaml")
    assert labels(matrix) == list(DEFAULT_TARGETS)
    skipped = [(n, t.label) for m, n, t in matrix.cells() if matrix.why_skipped(m.label, n, t)]
    assert skipped == [(128, "torch-cpu"), (128, "ort-cpu"), (128, "openvino-cpu")]


def test_the_languages_matrix_has_the_published_rows():
    listing = harness("run", ROOT / "configs" / "languages.yaml", "--dry-run").stdout
    rows = [line.split()[2] for line in listing.splitlines() if line.split()[1:2] == ["1"]]
    assert len(set(rows)) == 15
    assert [sum(row.endswith(host) for row in rows) for host in ("-cpp", "-csharp")] == [4, 4]


@pytest.mark.parametrize(
    "path", [*CONFIGS, ROOT / "harness/matrix/starter.yaml"], ids=lambda p: p.name
)
def test_every_shipped_matrix_loads_and_fits_the_schema(path):
    assert load_matrix(path).cells()
    jsonschema.validate(yaml.safe_load(Path(path).read_bytes()), json.loads(json_schema()))


def test_the_shipped_schema_is_current_and_catches_mistakes():
    schema = json.loads((ROOT / "configs/matrix.schema.json").read_bytes())
    assert schema == json.loads(json_schema()), "python -m harness.matrix.schema writes it"
    for wrong in ({"run": 3}, {"mode": "fast"}, {"targets": [{"runtime": "tf"}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"models": ["resnet18"], **wrong}, schema)


def test_without_targets_a_file_gets_the_runtime_that_it_needs(tmp_path):
    (tmp_path / "model.gguf").touch()
    usual = load_matrix({"models": ["resnet18"]}).targets
    *same, added = load_matrix({"models": ["resnet18", str(tmp_path / "model.gguf")]}).targets
    assert (same, added.label) == (usual, "llamacpp-cpu")
