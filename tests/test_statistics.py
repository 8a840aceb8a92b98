"""The statistics on seeded samples whose truth is known."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from journals import Synthetic
from scipy import stats

from harness.matrix.settings import Settings
from harness.quality.records import Check
from harness.results.ranking import alpha_for, places, speed
from harness.stats.comparisons import ALPHA, Comparisons, Series, interval, student, tukey
from harness.stats.stopping import MAX_ROUNDS, MIN_ROUNDS, StoppingRule

NOISE = 0.03 / math.sqrt(2)  # a cell's own: the ratio of two has a deviation of 3%
AUTO = alpha_for(Settings())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw(rng, truths, noise, rounds):
    """A row a cell. The machine drifts by 15% from round to round, for all cells alike."""
    own = rng.normal(size=(len(truths), rounds)) * np.reshape(noise, (-1, 1))
    return np.reshape(truths, (-1, 1)) * np.exp(own + rng.normal(0, 0.15, rounds))


def in_turns(table):
    return [Series.of(row, [str(number) for number in range(len(row))]) for row in table.tolist()]


def alone(rng, truths, noise, rounds):
    return [Series.of(truth * np.exp(rng.normal(0, noise, rounds))) for truth in truths]


def ranks(cells, alpha=ALPHA):
    return [place.rank for place in places(cells, alpha)]


def rate(repeats, happens):
    return sum(happens() for _ in range(repeats)) / repeats


def ranks_under_auto(table):
    """At worst: looking after every round, until no cell is undecided."""
    for rounds in range(MIN_ROUNDS, MAX_ROUNDS + 1):
        found = places(in_turns(table[:, :rounds]), AUTO)
        if all(place.standing != "undecided" for place in found):
            break
    return [place.rank for place in found]


@pytest.mark.parametrize("df", [1, 1.5, 2, 4, 9.25, 30, 1000])
@pytest.mark.parametrize("alpha", [ALPHA, AUTO])
def test_quantiles_agree_with_scipy(alpha, df):
    assert student(alpha, df) == pytest.approx(stats.t.isf(alpha / 2, df), rel=1e-4)
    for means in (3, 12, 100):
        tail = stats.studentized_range.sf(tukey(alpha, means, df) * math.sqrt(2), means, df)
        assert tail == pytest.approx(alpha, rel=2e-3)


def test_three_cells_in_three_rounds_get_tukeys_interval(rng):
    table = draw(rng, [1, 1.1, 1.2], NOISE, 3)
    logs = np.log(table)
    residuals = logs - logs.mean(0) - logs.mean(1, keepdims=True) + logs.mean()
    reach = stats.studentized_range.ppf(0.95, 3, 4) * math.sqrt((residuals**2).sum() / 4 / 3)
    cells = in_turns(table)
    found = Comparisons(cells).between(cells[1], cells[0])
    assert found.ratio == pytest.approx(table[1].mean() / table[0].mean())
    expected = np.exp((logs[1] - logs[0]).mean() + np.array([-reach, reach]))
    assert found.interval == pytest.approx(tuple(expected), rel=1e-5)


@pytest.mark.parametrize("trials", [2, 3, 10])
def test_a_cells_interval_covers_its_mean(rng, trials):
    def covers():
        low, high = interval(np.exp(rng.normal(-(0.15**2) / 2, 0.15, trials)).tolist())
        return low <= 1 <= high

    assert 0.935 < rate(2000, covers) < 0.965


@pytest.mark.parametrize("count", [2, 3, 6, 12])
def test_the_noisiest_pairs_interval_covers_their_ratio(rng, count):
    def covers():
        truths, noise = np.linspace(1, 1.3, count), NOISE * np.geomspace(1, 4, count)
        cells = in_turns(draw(rng, truths, noise, 3))
        low, high = Comparisons(cells).between(cells[-1], cells[-2]).interval
        return low <= truths[-1] / truths[-2] <= high

    assert rate(600, covers) > 0.93


@pytest.mark.parametrize("rounds", [3, 10])
@pytest.mark.parametrize("count", [2, 3, 4, 6, 12])
@pytest.mark.parametrize("shape", ["equal", "spread", "two noisy"])
def test_identical_cells_are_seldom_called_different(rng, count, rounds, shape):
    scales = {
        "equal": np.full(count, 2),
        "spread": np.geomspace(1, 4, count),
        "two noisy": np.r_[4, 4, np.ones(count - 2)],
    }[shape]
    repeats = 2400 // count
    found = [
        ranks(in_turns(draw(rng, [1] * count, NOISE * scales, rounds))) for _ in range(repeats)
    ]
    chance = 2 * math.sqrt(ALPHA / repeats)
    assert sum(each.count(1) == 1 for each in found) / repeats <= ALPHA + chance  # a false winner
    # Nine trials cannot tell unequal noise from chance; docs/verdicts.md states the cost.
    level = 0.07 if (count, rounds, shape) == (3, 3, "spread") else ALPHA
    assert sum(max(each) > 1 for each in found) / repeats <= level + chance


@pytest.mark.parametrize(("gap", "rounds"), [(1.10, 3), (1.05, 10)])
def test_a_true_difference_is_found_nine_times_in_ten(rng, gap, rounds):
    def found():
        return ranks(in_turns(draw(rng, [1, gap, 1.4], NOISE, rounds)))[1] == 2

    assert rate(2000, found) >= 0.9


def test_two_cells_alone_in_their_class_need_a_fourth_trial_for_that(rng):
    def found(rounds):
        return ranks(in_turns(draw(rng, [1, 1.1, 2.3], NOISE, rounds)))[1] == 2

    assert rate(1000, lambda: found(3)) >= 0.75
    assert rate(1000, lambda: found(4)) >= 0.9


def test_a_noisy_cell_far_behind_does_not_hide_a_difference(rng):
    def found():  # as measured for ONNX Runtime, OpenVINO and PyTorch
        return ranks(in_turns(draw(rng, [1, 1.1, 2.3], [0.016, 0.016, 0.073], 3)))[1] == 2

    assert rate(2000, found) >= 0.9


@pytest.mark.parametrize(
    ("truths", "noise"),
    [
        ([1, 1, 2.3], [1, 1, 4]),
        ([1, 1, 2.3], [4, 4, 1]),
        ([1, 1, 2.3], [1, 4, 1]),
        ([1, 1, 3, 3, 9, 9], [2] * 6),
    ],
)
def test_twins_beside_distant_cells_are_seldom_called_different(rng, truths, noise):
    def differ():
        found = ranks(in_turns(draw(rng, truths, NOISE * np.array(noise), 3)))
        return len(set(found)) > len(set(truths))

    assert rate(1500, differ) <= ALPHA + 2 * math.sqrt(ALPHA / 1500)


def test_auto_keeps_twins_level_beside_a_distant_cell(rng):
    def differ():
        return ranks_under_auto(draw(rng, [1, 1, 2.3], 5 * NOISE, MAX_ROUNDS))[:2] != [1, 1]

    assert rate(500, differ) <= ALPHA


@pytest.mark.parametrize(
    ("noise", "repeats"),
    [([1, 1], 500), ([5, 5], 500), ([1, 2, 4], 400), ([4, 4, 1, 1, 1, 1], 150)],
)
def test_looking_after_every_round_makes_no_more_false_winners(rng, noise, repeats):
    def differ():
        table = draw(rng, [1] * len(noise), NOISE * np.array(noise), MAX_ROUNDS)
        return max(ranks_under_auto(table)) > 1

    assert rate(repeats, differ) <= ALPHA


@pytest.mark.parametrize(("gap", "least"), [(1.10, 0.98), (1.05, 0.9)])
def test_the_stricter_level_of_auto_still_finds_a_difference(rng, gap, least):
    def found():
        return ranks_under_auto(draw(rng, [1, gap, 2], NOISE, MAX_ROUNDS))[1] == 2

    assert rate(300, found) >= least


@pytest.mark.parametrize("alpha", [ALPHA, AUTO])
def test_a_twofold_gap_between_cells_that_ran_alone_survives_a_large_column(rng, alpha):
    def found():
        cells = alone(rng, [1, *[2] * 11], 0.1, 3)
        return Comparisons(cells, alpha).between(cells[1], cells[0]).verdict == "different"

    assert rate(300, found) >= 0.95


@pytest.mark.parametrize("count", [2, 6])
def test_identical_cells_that_ran_alone_are_seldom_called_different(rng, count):
    assert rate(800, lambda: max(ranks(alone(rng, [1] * count, 0.13, 3))) > 1) <= ALPHA


def test_trials_pair_by_block_when_a_resume_left_gaps():
    run = Synthetic()
    run.cell("ort-cpu", [10, 20, None, 15, 30, 12])
    run.cell("openvino-cpu", [11, 22.02, 19, 16.5, 32.9, None])
    slower = run.results().cell(target="openvino-cpu")
    assert (slower.rank, slower.standing) == (2, "slower")
    assert slower.ratio == pytest.approx(1.1, abs=0.001)
    assert slower.ratio_interval[0] == pytest.approx(1.1, abs=0.005)


def test_unpartnered_trials_cannot_turn_a_verdict_round():
    run = Synthetic()
    run.cell("ort-cpu", [10, 10, 10, 30])  # faster in every shared round, slower on average
    run.cell("openvino-cpu", [11, 11, 11, None])
    assert [cell.rank for cell in run.results().cells] == [1, 2]


def undecided(run):
    ranked = ([c for c in column.cells if c.standing] for column in run.results().columns())
    return any(StoppingRule().undecided(list(map(speed, cells))) for cells in ranked)


@pytest.mark.parametrize(
    ("rival", "goes_on"),
    [([20, 20.1, 19.9], False), ([10.01, 10, 10.02], False), ([9.5, 11, 10.6], True)],
)
def test_auto_stops_on_a_difference_or_a_tie(rival, goes_on):
    run = Synthetic(trials="auto")
    run.cell("ort-cpu", [10, 10, 10])
    run.cell("openvino-cpu", rival)
    assert undecided(run) is goes_on
    assert (run.results().cell(target="openvino-cpu").standing == "undecided") is goes_on


def test_auto_does_not_wait_for_wrong_cells_or_unlike_loads():
    run = Synthetic(trials="auto")
    run.cell("ort-cpu", [10, 10, 10])
    run.cell("openvino-cpu", [9.5, 11, 10.6], check=Check(mismatch="wrong"))
    run.cell("ort-cpu-c1", [9.5, 11, 10.6], spec={"concurrency": 1})
    assert not undecided(run)


tables = st.integers(2, 5).flatmap(
    lambda rounds: st.lists(
        st.lists(st.floats(1, 4), min_size=rounds, max_size=rounds), min_size=1, max_size=6
    )
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(tables, st.booleans())
def test_ranks_follow_the_figures_whatever_the_order_or_unit(rows, turns):
    def series(table):
        return in_turns(table) if turns else [Series.of(row) for row in table.tolist()]

    table = np.array(rows)
    cells = series(table)
    found = places(cells, ALPHA)
    assert [place.standing for place in found].count("fastest") == 1
    for cell, place in zip(cells, found, strict=True):
        assert 1 <= place.rank <= 1 + sum(cell.shown > 1.03 * other.shown for other in cells)
        assert place.ratio >= 1
        assert place.rank > 1 or place.standing != "slower"
        if place.ratio_interval:
            assert place.ratio_interval[0] <= place.ratio <= place.ratio_interval[1]
    assert ranks(series(table[::-1]))[::-1] == ranks(cells) == ranks(series(table * 1024))
