"""`harness profile`, with the real profilers."""

import csv
import json
import subprocess

import numpy as np
import onnx
import pytest
from jobs import job_of
from scripted import echo_model, scripted, steps
from support import HARNESS, eventually, harness, onnx_model, run_matrix, write_matrix

from harness.errors import BadInputError
from harness.protocol.job import Model
from harness.report.blocks import markdown
from harness.report.profile import column_blocks
from harness.results.profiles import records
from harness.results.summary import load
from harness.runtimes.openvino.profiler import OpenVinoProfiler
from harness.runtimes.ort.profiler import OnnxRuntimeProfiler, read_events
from harness.worker.profile import _run

TARGETS = ["torch-cpu", "ort-cpu", "openvino-cpu"]
FACTORY = """
import itertools, torch

CALLS = itertools.count()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = torch.nn.Conv2d(4, 4, 3, groups=4)
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        if next(CALLS) < 3:
            x = x.cos()
        return self.layer(self.depthwise(x).flatten(2))
"""


def profiled(folder, **keys):
    done = harness("profile", write_matrix(folder, **keys), "--out", folder / "out")
    assert done.code == 0, done.stdout + done.stderr
    done.out = folder / "out"
    done.by_target = {cell.target: cell for cell in records.read(done.out).cells}
    return done


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return profiled(tmp_path_factory.mktemp("resnet"), models=["resnet50"], targets=TARGETS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_resnet50_has_its_published_totals(resnet, target):
    cell = resnet.by_target[target]
    assert sum(op.flops or 0 for op in cell.ops) / 2 == pytest.approx(4.09e9, rel=0.02)
    assert sum(op.param_bytes or 0 for op in cell.ops) / 4 == pytest.approx(25.6e6, rel=0.02)
    counts = {total.name: total.count for total in cell.families}
    assert (counts["convolution"], counts["matrix product"], counts["pooling"]) == (53, 1, 2)
    assert "other" not in counts


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_the_parts_add_up_to_the_run(resnet, target):
    cell = resnet.by_target[target]
    outside = [ms for ms in cell.outside_ms.values() if ms is not None]
    assert min(outside) >= 0
    assert sum(op.mean_ms for op in cell.ops) + sum(outside) == pytest.approx(cell.run_ms)
    assert (cell.runs, cell.warmup_runs, cell.cut_short) == (2, 1, False)
    assert cell.slowdown > 0
    assert (cell.outside_ms["allocate_memory"] is not None) == (target == "torch-cpu")


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.slow
def test_fused_nodes_are_shown_as_fused(resnet, target):
    first = next(op for op in resnet.by_target[target].ops if op.family == "convolution")
    assert "Relu" in first.fused


@pytest.mark.slow
def test_one_screen_compares_the_targets(resnet):
    lines = resnet.stdout.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert any(all(target in line for target in TARGETS) for line in lines)
    assert "not exposed" in resnet.stdout


def test_the_largest_difference_is_named_first():
    def cell(target, unprofiled_ms, **times):
        families = [
            records.Total(name=name, count=1, mean_ms=ms, share=0) for name, ms in times.items()
        ]
        place = {"model": "m", "batch_size": 1, "target": target, "status": "ok"}
        runs = {"run_ms": sum(times.values()), "unprofiled_ms": unprofiled_ms}
        return records.ProfiledCell(**place, **runs, families=families)

    cells = [cell("a", 56, convolution=52, activation=9), cell("b", 48, convolution=50)]
    text = markdown(column_blocks([*cells, cell("c", 49, convolution=55)]))
    assert "8.00 ms slower than b; as profiled, activation +9.00, convolution +2.00" in text
    assert "**c:** about tied with b" in text  # only its profiler is slower
    assert text.index("| activation") < text.index("| convolution")


@pytest.mark.slow
def test_the_lists_and_traces_are_written(resnet):
    with (resnet.out / "operators.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == sum(len(cell.ops) for cell in resnet.by_target.values())
    assert resnet.by_target["openvino-cpu"].trace is None
    for cell in map(resnet.by_target.get, TARGETS[:2]):
        events = json.loads((resnet.out / cell.trace).read_bytes())["traceEvents"]
        assert sum(event["ph"] == "X" for event in events) == 2 * (len(cell.ops) + 1)


@pytest.mark.slow
def test_pytorch_counts_neither_the_warm_up_nor_nested_operators(tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)
    model = {"python": "model.py:Model", "inputs": {"x": [1, 4, 6, 6]}}
    done = profiled(tmp_path, models=[model], targets=["torch-cpu"], runs=5, average_last=2)
    cell = done.by_target["torch-cpu"]
    assert not {"aten::cos", "aten::convolution"} & {op.type for op in cell.ops}
    flops = {total.name: total.flops for total in cell.families}
    assert flops["depthwise convolution"] == 2 * 64 * 9
    # Four rows: 16 x 48, 16 x 16, 16 x 32 and 32 x 16 weights, and two products of 4 x 16.
    assert flops["matrix product"] == 2 * 4 * (768 + 256 + 512 + 512 + 2 * 64)
    assert cell.ops[0].name == "conv2d #1 (depthwise)"


def test_packed_weights_and_odd_names(tmp_path):
    text = """m (float[batch,64] x) => (float[batch,8] y) {
        h = MatMul(x, a)  g = Sin(h)  y = MatMul(g, b) }"""
    weights = {"a": np.ones((64, 32), np.float32), "b": np.ones((32, 8), np.float32)}
    model = onnx.load(onnx_model(tmp_path / "m.onnx", text, **weights))
    model.graph.node[1].name = '=SUM(1) "[red]'
    onnx.save(model, tmp_path / "m.onnx")
    targets = [*TARGETS[:2], {"runtime": "ort", "device": "cpu", "concurrency": 2}]
    done = profiled(tmp_path, models=["m.onnx"], targets=targets, batch_sizes=[3])
    assert [cell.status for cell in done.by_target.values()] == ["unsupported", "ok", "unsupported"]
    costs = [(op.flops, op.bytes_read, op.param_bytes) for op in done.by_target["ort-cpu"].ops]
    assert costs == [(12288, 768 + 8192, 8192), (96, 384, 0), (1536, 384 + 1024, 1024)]
    assert '=SUM(1) "[red]' in done.stdout
    assert "'=SUM(1)" in (done.out / "operators.csv").read_text(encoding="utf-8")


def test_ort_counts_a_branch_once_and_only_whole_runs(tmp_path):
    text = """m (float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = t () => (float[4] a) { a = Sin(x) },
                   else_branch = e () => (float[4] b) { b = Cos(x) }> }"""
    model = Model(str(onnx_model(tmp_path / "m.onnx", text)))
    profiler = OnnxRuntimeProfiler(job_of("ort", folder=tmp_path, model=model))
    profiler.load()
    profiler.prepare()
    profiler.set_inputs({"x": np.ones(4, np.float32), "c": np.array(True)})
    for counted in (1, 2):  # each turn warms up first
        profiler.warm(profiler.execute, 2)
        profiler.watch(profiler.execute, counted)
    [node] = profiler.finish(3).nodes.values()
    assert (node["type"], node["calls"]) == ("If", 3)
    lines = next(tmp_path.glob("events*")).read_text().splitlines(keepends=True)
    cut = read_events(lines[:-3], iter([False, False, True, False, False, True, True]))
    assert (cut.runs, [node["calls"] for node in cut.nodes.values()]) == (2, [2])


def test_openvino_leaves_the_warm_up_out_of_its_running_means(tmp_path):
    """The warm-up has 20,000 times the rows, so a counter that kept it would exceed the run."""
    text = "m (float[n,256] x) => (float[n,256] y) { y = MatMul(x, w) }"
    path = onnx_model(tmp_path / "m.onnx", text, w=np.ones((256, 256), np.float32))
    profiler = OpenVinoProfiler(job_of("openvino", model=Model(str(path), shapes={"x": [-1, 256]})))
    profiler.load()
    profiler.prepare()
    large, small = ({"x": np.ones((rows, 256), np.float32)} for rows in (20_000, 1))
    profiler.set_inputs(large)
    profiler.warm(profiler.execute, 1)
    profiler.set_inputs(small)
    [timed] = profiler.watch(lambda: _run(profiler, small), 1)
    total_ns = sum(node["total_ns"] for node in profiler.finish(1).nodes.values())
    assert 0 < total_ns <= timed.execute


def test_a_folder_without_a_profile_is_bad_input(tmp_path):
    with pytest.raises(BadInputError, match="harness profile"):
        records.read(tmp_path)


def test_a_profile_has_the_journal_the_retry_and_the_resuming_of_a_run(tmp_path):
    targets = [
        scripted(tmp_path, "steady", ms=0.5),
        scripted(tmp_path, "crowded", fault="oom", trials=[0]),
        scripted(tmp_path, "late", {"device": "cuda"}, fault="hang", trials=[1]),
    ]
    out = tmp_path / "out"
    keys = {"batch_sizes": [1, 2], "exclude": {"batch_size": 2, "device": "cpu"}}
    matrix = write_matrix(tmp_path, models=[echo_model(tmp_path)], targets=targets, **keys)
    with subprocess.Popen([*HARNESS, "profile", matrix, "--out", out]) as command:
        try:
            eventually(lambda: [step["name"] for step in steps(tmp_path, "load")].count("late") > 1)
        finally:
            command.terminate()
    assert command.returncode == 130
    steady, crowded, *_, late = records.read(out).cells
    assert (steady.status, crowded.status, late.status) == ("ok", "ok", "skipped")
    assert (steady.run_ms, steady.unprofiled_ms, steady.slowdown) == (2, 0.5, 4)
    assert steady.ops[0].name == "/usr/Relu"

    refused = harness("run", matrix, "--out", out, "--resume")
    assert (refused.code, "the command" in refused.stderr) == (2, True)
    assert harness("profile", matrix, "--out", out, "--resume").code == 0
    assert [step["name"] for step in steps(tmp_path, "load")].count("steady") == 1
    finished = records.read(out)
    assert (finished.cells[0], finished.cells[-1].status) == (steady, "ok")

    (out / "profile.json").unlink()
    assert harness("report", out).code == 0
    assert records.read(out) == finished
    assert "holds a profile" in harness("pick", out).stderr


def test_a_profiles_trials_are_not_pooled_with_results(tmp_path):
    keys = {"models": [echo_model(tmp_path)], "targets": [scripted(tmp_path, "only")]}
    run, why = run_matrix(tmp_path, **keys), profiled(tmp_path, **keys)
    assert harness("report", run.out, why.out, "--out", tmp_path / "both").code == 0
    assert len(load(tmp_path / "both").cell().trials) == 1
    assert "Operators: echo" in (tmp_path / "both/report.html").read_text(encoding="utf-8")
