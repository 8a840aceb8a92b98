import json

import numpy as np
import pytest
from journals import MB, Synthetic, example, rss

from harness.errors import BadInputError
from harness.quality.records import Check
from harness.results.cells import Results
from harness.results.records import Actual, Failure, GroupInfo, Stopped, Trial
from harness.results.summary import summarise


def ns(*milliseconds):
    return [round(ms * 1e6) for ms in milliseconds]


def one_cell(run=None, spec=None, **fields):
    run = run or Synthetic()
    run.cell("ort-cpu", 10, spec=spec, **fields)
    return run.results().cell()


def test_the_figure_is_the_mean_of_the_last_runs_with_none_dropped():
    run = Synthetic(runs=5, average_last=3)
    run.cell(
        "ort-cpu", 1, batch_size=4, samples_ns=ns(90, 50, 1, 2, 9), execute_ns=ns(0, 0, 1, 1, 7)
    )
    cell = run.results().cell()
    assert (cell.mean_ms, cell.median_ms, cell.min_ms) == (4, 2, 1)
    assert (cell.execute_ms, cell.io_ms, cell.items_per_s) == (3, 1, 1000)
    assert cell.stdev_ms == pytest.approx((3 * 38 / 8) ** 0.5)
    assert cell.percentiles_ms == {}


def test_a_percentile_needs_ten_samples_above_it():
    cell = one_cell(Synthetic(trials=1, runs=201, average_last=201), samples_ns=ns(*range(201)))
    assert cell.percentiles_ms == {"p50": 100, "p90": 180, "p95": 190}


def test_groups_are_weighted_and_keep_their_own_last_runs():
    run = Synthetic(runs=3, average_last=2)
    groups = [GroupInfo(dims={"batch": 1}, weight=3), GroupInfo(dims={"batch": 5}, items=5)]
    run.workload(batch_size=None, groups=groups)
    run.cell("ort-cpu", 1, batch_size=None, samples_ns=ns(99, 99, 1, 9, 3, 11), execute_ns=None)
    cell = run.results().cell()
    assert [(s.dims, s.mean_ms) for s in cell.shapes] == [({"batch": 1}, 2), ({"batch": 5}, 10)]
    assert (cell.mean_ms, cell.items_per_s, cell.median_ms) == (4, 500, 3)


def test_memory_is_shown_net_and_stored_as_measured():
    cell = one_cell(rss_bytes={**rss(600, baseline_mb=400), "load": None})
    assert (cell.net_rss_bytes["peak"], cell.net_rss_bytes["load"]) == (200 * MB, None)
    assert cell.peak_rss_bytes == cell.trials[0].rss_bytes["peak"] == 600 * MB
    assert cell.device_memory_bytes is None


@pytest.mark.parametrize(("precision", "gb_per_s"), [("fp32", 2), ("fp16", 1), ("int8", None)])
def test_an_operator_gets_its_rates(precision, gb_per_s):
    run = Synthetic()
    run.workload(flops=6 * MB, moved_bytes=4 * MB, half_moved_bytes=2 * MB)
    cell = one_cell(run, {"precision": precision}, samples_ns=ns(2) * 20)
    assert (cell.gflop_per_s, cell.gb_per_s) == (3, gb_per_s)


def test_one_trial_gives_no_interval_and_no_rank():
    run = Synthetic(trials=1)
    run.cell("ort-cpu", [10])
    run.cell("torch-cpu", [50])
    found = [(c.interval_ms, c.rank, c.ratio, c.ratio_interval) for c in run.results().cells]
    assert found == [(None, None, 1, None), (None, None, 5, None)]


def test_ranks_count_the_faster_and_different_and_pass_over_a_mismatch():
    run = Synthetic()
    for target, ms in {"a-cpu": 10, "b-cpu": 10.1, "c-cpu": 20}.items():
        run.cell(target, ms)
    run.cell("d-cpu", [1, 1, 1], check=Check(error=0.5, mismatch="wrong"))
    cells = run.results().cells
    assert [cell.rank for cell in cells] == [1, 1, 3, None]
    assert [cell.standing for cell in cells] == ["fastest", "tied", "slower", None]
    assert (cells[3].status, cells[3].reason, cells[3].mean_ms) == ("mismatch", "wrong", 1)


def test_cells_under_load_rank_by_throughput_among_their_like():
    run = Synthetic()
    run.cell("a-cpu", 1)
    run.cell("b-cpu", 10, spec={"concurrency": 2}, requests_per_s=100)
    run.cell("c-cpu", 20, spec={"concurrency": 2}, requests_per_s=150, samples_ns=ns(30, 10) * 10)
    cells = run.results().cells
    assert [cell.rank for cell in cells] == [1, 2, 1]
    assert (cells[1].ratio, cells[2].items_per_s) == (pytest.approx(1.5), 150)
    assert cells[2].trials[0].kept == 20


def test_a_failure_hides_earlier_trials_until_a_resume_tries_again():
    run = Synthetic()
    run.cell("ort-cpu", [10, 10])
    failure = Failure(status="crashed", reason="SIGSEGV", phase="execute")
    run.records.append(Stopped(**run.plan("ort-cpu"), failure=failure))
    cell = run.results().cell()
    assert (cell.status, cell.phase, cell.mean_ms, cell.trials) == ("crashed", "execute", None, [])
    run.cell("ort-cpu", [None, None, 10])
    assert len(run.results().cell().trials) == 3


@pytest.mark.parametrize(
    ("other", "usual", "strict"),
    [("skipped", 0, 0), ("unavailable", 0, 1), ("unsupported", 0, 1), ("timeout", 1, 1)],
)
def test_exit_codes(other, usual, strict):
    run = Synthetic()
    run.stop("ort-cuda", other, "why")
    assert run.results().exit_code(False) == 1
    run.cell("ort-cpu", 1)
    assert (run.results().exit_code(False), run.results().exit_code(True)) == (usual, strict)


def test_results_are_strict_json_and_load_again():
    run = example()
    run.cell("nan-cpu", 1, check=Check(error=float("nan"), mismatch="NaN"), samples_ns=[0] * 20)
    results = run.results()
    document = json.loads(results.model_dump_json(), parse_constant=pytest.fail)
    assert Results.model_validate(document) == results
    assert results.cell("net", 128, "openvino-cpu").reason == "not reached"


def measured(ms=10, machine="m1", identity="same", version="1.0", **settings):
    run = Synthetic(machine, **settings)
    run.workload(identity=identity)
    run.cell("ort-cpu", [ms] * 3, spec={"version": version})
    return run.records


def figures(records):
    cells = summarise(records).cells
    return [(c.machine, c.model, c.target, c.mean_ms, len(c.trials)) for c in cells]


def test_the_same_trial_given_twice_counts_once():
    records = measured()
    assert summarise(records + records) == summarise(records)


def test_like_runs_on_one_machine_pool_and_machines_never_do():
    assert figures(measured(10) + measured(20) + measured(40, "m2")) == [
        ("m1", "net", "ort-cpu", 15, 6),
        ("m2", "net", "ort-cpu", 40, 3),
    ]


@pytest.mark.parametrize(
    ("change", "model", "target"),
    [
        ({"identity": "other"}, "net (2)", "ort-cpu"),
        ({"mode": "inference_only"}, "net (2)", "ort-cpu"),
        ({"version": "2.0"}, "net", "ort-cpu (2)"),
    ],
)
def test_unlike_runs_are_kept_apart(change, model, target):
    records = measured(10) + measured(20, **change)
    assert figures(records) == [("m1", "net", "ort-cpu", 10, 3), ("m1", model, target, 20, 3)]
    assert "kept apart" in summarise(records).cells[1].notes[0]


@pytest.mark.parametrize(("cpu", "machines"), [("Example CPU", ["m2"]), ("Other", ["m1", "m2"])])
def test_a_cell_that_went_to_an_identical_machine_is_shown_once(cpu, machines):
    run = Synthetic()
    run.plan("ort-cpu")
    run.machine("m2", cpu=cpu)
    run.cell("ort-cpu", 10)
    assert [cell.machine for cell in run.results().cells] == machines


def test_records_that_contradict_each_other_are_bad_input():
    records = measured()
    with pytest.raises(BadInputError, match="never planned"):
        summarise([*records[:2], records[-1]])
    with pytest.raises(BadInputError, match="too few samples"):
        summarise([*records, Trial(**{**dict(records[-1]), "samples_ns": []})])


@pytest.mark.parametrize(
    ("code", "fields"),
    [
        ("not_settled", {"samples_ns": ns(*(40 * 0.93**run for run in range(20)))}),
        ("not_settled", {"samples_ns": ns(*range(1, 21))}),
        ("noisy", {"samples_ns": ns(5, 5, 40, 5) * 5}),
        ("busy_machine", {"other_load": 1.0}),
        ("power_saving", {"power_saving": "on battery"}),
        ("memory_growth", {"rss_trace": [(100 + turn) * MB for turn in range(20)]}),
        ("cpu_fallback", {"actual": Actual(device="cuda:0", cpu_operators={"TopK": 2})}),
        ("unchecked_output", {"check": Check(unchecked="the reference is constant")}),
        ("emulated_precision", {"spec": {"precision": "fp16"}, "actual": Actual(precision="fp32")}),
        (None, {"samples_ns": ns(90, 40, 20) + ns(10) * 17}),
        (None, {"rss_trace": [100 * MB] * 12 + [160 * MB] * 8}),
        (None, {"spec": {"precision": "auto"}, "actual": Actual(precision="fp32")}),
        (None, {"spec": {"precision": "bf16"}, "actual": Actual(precision=None)}),
    ],
)
def test_each_warning_has_its_cause(code, fields):
    warnings = one_cell(**fields).warnings
    assert [warning.code for warning in warnings] == ([code] if code else [])
    assert all(warning.remedy for warning in warnings)


def test_drift_alone_raises_no_warning():
    rng, run = np.random.default_rng(0), Synthetic()
    for number in range(200):
        for _ in range(3):
            drift = rng.normal(0, 0.15) + np.cumsum(rng.normal(0, 0.04, 20))
            times = 50 * np.exp(drift + rng.normal(0, 0.08, 20))
            run.cell("ort-cpu", [1], model=f"net{number}", samples_ns=ns(*times))
    assert sum(bool(cell.warnings) for cell in run.results().cells) <= 1


@pytest.mark.parametrize(("stored", "codes"), [("fp16", ["emulated_precision"]), ("int8", [])])
def test_a_low_precision_file_keeps_its_label(stored, codes):
    run = Synthetic()
    run.workload(precision=stored)
    actual = Actual(precision=stored, compute_precision="fp32")
    cell = one_cell(run, {"precision": stored}, actual=actual)
    assert (cell.actual.precision, [warning.code for warning in cell.warnings]) == (stored, codes)


def test_notes_on_default_precision_and_random_weights():
    run = Synthetic()
    run.workload(random_weights=True)
    run.cell("a-cpu", 1)
    run.cell("b-cpu", 1, actual=Actual(precision="fp32", default_precision="bf16"))
    run.cell("c-cpu", 1, spec={"precision": "auto"}, actual=Actual(precision="bf16"))
    plain, held_back, lowered = (cell.notes for cell in run.results().cells)
    assert plain == []
    assert "would compute in bf16" in held_back[0]
    assert "predicts nothing about accuracy" in lowered[0]
