"""One set of numbers: figures and ratios from one model, on seeded runs whose truth is known."""

import itertools

import numpy as np
import pytest
from journals import Synthetic
from scripted import echo_model, scripted
from support import harness

from harness import api
from harness.engine import rounds
from harness.report import screen
from harness.results.cells import TrialResult
from harness.results.ranking import places, series_of
from harness.stats.comparisons import ALPHA
from harness.stats.drift import Measurement, fit
from harness.stats.stopping import MAX_ROUNDS, StoppingRule, lead_of

RUNS = 44  # of a close cell in the main job, with its extra runs


def one_round(rng, truths, number, machine_stalls=0.0, own_stalls=None, process=0.005, stall=3):
    """Runs with drift from round to round and from run to run. A stall multiplies a run's time."""
    drift = rng.normal(0, 0.15) + np.cumsum(rng.normal(0, 0.02, RUNS))
    trials = []
    for truth, stalls in zip(truths, own_stalls or [0] * len(truths), strict=True):
        runs = truth * np.exp(drift + rng.normal(0, process) + rng.normal(0, 0.02, RUNS))
        runs *= np.where(rng.random(RUNS) < machine_stalls + stalls, stall, 1)
        trials.append(Measurement(runs[:10].mean(), str(number), runs=runs.tolist()))
    return trials


def as_series(cells):
    return [
        series_of(fitted, [TrialResult.model_construct(block=trial.block) for trial in trials])
        for fitted, trials in zip(fit(cells), cells, strict=True)
    ]


def column(rng, truths, count, **noise):
    made = [one_round(rng, truths, number, **noise) for number in range(count)]
    return list(zip(*made, strict=True))


def raced(rng, truths, **noise):
    """Run a column as `trials: auto` does. Return its winner, and whether that is settled."""
    cells, due, rule = [[] for _ in truths], range(len(truths)), StoppingRule()
    for number in range(MAX_ROUNDS):
        trials = one_round(rng, truths, number, **noise)
        for at in due:
            cells[at].append(trials[at])
        series = as_series(cells)
        again = [
            *rule.undecided(series),
            *(s for s in series if rule.needs_second_trial(s, series)),
        ]
        if not (due := {series.index(cell) for cell in again}):
            break
    lead = lead_of(series, sequential=True)
    return series.index(lead.leader), lead.within is not None and lead.within <= 0.05


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_paired_medians_halve_the_deviation_of_identical_cells_on_a_machine_that_stalls(rng):
    cells = column(rng, [1, 1], 100, machine_stalls=0.02)
    first, second = fit(cells)
    robust = np.log(np.divide(first.levels, second.levels)).std()
    plain = np.log([np.mean(a.runs) / np.mean(b.runs) for a, b in zip(*cells, strict=True)]).std()
    assert robust < 0.015 < 0.04 < plain


@pytest.mark.parametrize("machine_stalls", [0, 0.01, 0.05])
@pytest.mark.parametrize(("count", "trials"), [(2, 3), (4, 3), (2, 10)])
def test_identical_cells_seldom_have_a_winner(rng, count, trials, machine_stalls):
    def has_winner():
        cells = column(rng, [1] * count, trials, machine_stalls=machine_stalls, process=0.02)
        return [place.rank for place in places(as_series(cells), ALPHA)].count(1) == 1

    assert np.mean([has_winner() for _ in range(200)]) <= ALPHA + 2 * (ALPHA / 200) ** 0.5


@pytest.mark.parametrize(
    ("share", "machine_stalls"), [(0.05, 0), (0.1, 0), (0.1, 0.01), (0.2, 0.01)]
)
def test_a_runtime_that_stalls_does_not_win_by_its_typical_run(rng, share, machine_stalls):
    steady = (1 + 2 * share) / 1.06  # its mean is 6% below that of the one that stalls
    noise = {"own_stalls": [share, 0], "machine_stalls": machine_stalls}
    outcomes = [raced(rng, [1, steady], **noise) for _ in range(100)]
    assert np.mean([winner == 0 and settled for winner, settled in outcomes]) <= ALPHA


def test_a_runtime_that_stalls_rarely_but_long_is_settled_on_only_if_no_stall_is_seen(rng):
    noise = {"own_stalls": [1 / 60, 0], "stall": 20}
    outcomes = [raced(rng, [1, 1.1], **noise) for _ in range(100)]
    none_in_three_rounds = (1 - 1 / 60) ** (3 * RUNS)
    wrong = np.mean([winner == 0 and settled for winner, settled in outcomes])
    assert wrong <= none_in_three_rounds + ALPHA


@pytest.mark.parametrize("process", [0.02, 0.15])
def test_leaving_after_one_round_seldom_drops_the_fastest(rng, process):
    outcomes = [raced(rng, [1, 1.051, 2], process=process) for _ in range(100)]
    assert np.mean([winner != 0 and settled for winner, settled in outcomes]) <= ALPHA


def nanoseconds(*milliseconds):
    return [round(value * 1e6) for value in milliseconds]


@pytest.mark.parametrize("steady_ms", [11, 13])
def test_persistent_stalls_are_counted_and_named(steady_ms):
    run = Synthetic()
    run.cell("a-cpu", 10, samples_ns=nanoseconds(*[10] * 19, 30))
    run.cell("b-cpu", [steady_ms] * 3)
    stalling, steady = run.results().cells
    assert (stalling.adjusted_ms, steady.adjusted_ms) == pytest.approx((12, steady_ms))
    assert "it stalls trial after trial at batch 1, which adds 20%" in " ".join(stalling.notes)
    assert not steady.notes
    assert "a-cpu: it stalls" in screen.as_text(run.results())


def test_one_stall_changes_no_figure_but_leaves_the_lead_unsettled():
    run = Synthetic()
    run.cell("a-cpu", [10] * 3)
    run.records[-1] = run.records[-1].replace(samples_ns=nanoseconds(*[10] * 19, 100))
    run.cell("b-cpu", [11] * 3)
    stalled, other = run.results().cells
    assert (stalled.mean_ms, stalled.standing, other.ratio) == (13, "fastest", pytest.approx(1.1))
    assert (stalled.adjusted_ms, other.adjusted_ms) == pytest.approx((10, 11))
    assert not stalled.notes
    assert not run.results().recommendations[0].settled


def test_a_cell_of_one_trial_is_not_inflated_by_a_rivals_stalls():
    run = Synthetic(trials="auto")
    run.cell("a-cpu", 10, samples_ns=nanoseconds(*[10] * 19, 60))
    run.cell("b-cpu", [16] * 3)
    run.cell("c-cpu", [30])
    assert [cell.adjusted_ms for cell in run.results().cells] == pytest.approx([15, 16, 30])


@pytest.mark.parametrize(
    ("specs", "flags"),
    [
        ([{"rate": 10}, {"rate": 20}], "--rate 20"),
        ([{"rate": 10}, {"rate": "max", "max_p99": 50}], "--for capacity --max-p99 50ms"),
        ([{"concurrency": 2}], "--for throughput"),
    ],
)
def test_the_suggested_command_names_one_load(specs, flags):
    run = Synthetic()
    for number, spec in enumerate(specs):
        run.cell(f"a{number}-cpu", 10, spec=spec)
    assert " ".join(str(run.results()).split()).endswith(f"harness tune matrix.yaml {flags}")


def test_figures_divide_although_cells_made_different_rounds(tmp_path):
    run = Synthetic(trials="auto")
    run.cell("torch-cpu", [20])
    run.cell("ort-cpu", [10, 30, 50])
    run.cell("openvino-cpu", [11, 33, None])
    results = run.results()
    assert [cell.mean_ms for cell in results.cells] == [20, 30, 22]
    assert [cell.adjusted_ms for cell in results.cells] == pytest.approx([60, 30, 33])
    assert [cell.ratio for cell in results.cells] == pytest.approx([2, 1, 1.1])
    assert results.cell(target="torch-cpu").items_per_s == 50
    rows = [line.split() for line in str(results).splitlines()]
    assert ["torch-cpu", "60.0", "2.0x", "slower"] in rows
    # A budget goes by the plain mean.
    assert api.pick(results, max_latency="29ms") is None
    assert "Pick ort-cpu at batch 1: 30.0 ms" in harness("pick", run.write(tmp_path)).stdout


def test_one_trial_gives_the_means_and_their_ratio():
    run = Synthetic(trials=1)
    run.cell("a-cpu", 10, samples_ns=nanoseconds(*[10] * 19, 30))
    run.cell("b-cpu", [11])
    assert [(c.adjusted_ms, c.ratio) for c in run.results().cells] == [(12, 12 / 11), (11, 1)]


def disturbed(rounds_disturbed, **cells):
    run = Synthetic()
    for target, figures in cells.items():
        run.cell(f"{target}-cpu", figures)
    run.records = [
        record.replace(other_load=0.8)
        if getattr(record, "round", -1) in rounds_disturbed
        else record
        for record in run.records
    ]
    return run.results()


def test_a_disturbed_round_is_kept_and_left_out_of_the_verdict():
    results = disturbed([1], a=[10, 90, 10, 10], b=[11, 20, 11, 11])
    first, second = results.cells
    assert (first.mean_ms, first.adjusted_ms, len(first.trials)) == pytest.approx((30, 10, 4))
    assert [trial.disturbed for trial in second.trials] == [False, True, False, False]
    assert [(r.target, r.settled) for r in results.recommendations] == [("a-cpu", True)]
    assert not first.warnings
    assert "disturbed 1 of 4 rounds" in str(results)


@pytest.mark.parametrize("rounds_disturbed", [[0, 1, 2], [0, 2]])
def test_a_machine_that_does_not_get_quiet_settles_nothing(rounds_disturbed):
    results = disturbed(rounds_disturbed, a=[10] * 3, b=[20] * 3)
    [found] = results.recommendations
    assert not found.settled
    assert "the machine was busy" in found.reason


def test_a_cell_of_only_a_disturbed_round_is_placed_by_its_ratio_in_it():
    results = disturbed([0], a=[30, 10, 10], b=[33, 12, 12], c=[90])
    assert [cell.adjusted_ms for cell in results.cells][:2] == pytest.approx([10, 12], rel=1e-4)
    assert results.cells[2].adjusted_ms == pytest.approx(31.3, rel=0.01)
    assert [warning.code for warning in results.cells[2].warnings] == ["busy_machine"]


@pytest.mark.parametrize(("budget", "counts"), [(60, [4, 4, 2]), (0, [3, 3, 2])])
def test_auto_makes_a_disturbed_round_again_within_the_budget(
    tmp_path, monkeypatch, budget, counts
):
    loads = itertools.chain([2.0], itertools.repeat(0.0))
    monkeypatch.setattr(rounds.LoadMeter, "other_load", lambda self: next(loads))
    targets = [
        scripted(tmp_path, name, ms=ms) for name, ms in {"a": 10, "b": 10.1, "c": 30}.items()
    ]
    matrix = {"models": [echo_model(tmp_path)], "targets": targets, "runs": 3, "budget": budget}
    results = api.measure(matrix, tmp_path / "out")
    assert [len(cell.trials) for cell in results.cells] == counts
    assert results.recommendations[0].settled


def test_throughput_is_judged_among_all_batch_sizes():
    def picked(at_batch_4):
        run = Synthetic()
        run.cell("a-cpu", [10, 10.1, 9.9])
        run.cell("b-cpu", [30, 30.3, 29.7])
        run.cell("a-cpu", at_batch_4, batch_size=4)
        return api.pick(run.results(), "throughput")

    overlapping, apart = picked([36, 46, 41]), picked([80, 80.4, 79.6])
    assert (overlapping.batch_size, overlapping.settled) == (1, False)
    assert apart.settled
    assert "the next, a-cpu at batch 4, is 2.0x slower" in apart.reason


def test_a_single_target_is_not_called_the_fastest():
    run = Synthetic()
    run.cell("a-cpu", 10)
    assert "fastest" not in str(run.results())
