"""The output check can fail, and knows when it proves nothing."""

import itertools

import numpy as np
import pytest

from harness.build.workers import tensors_in
from harness.quality.outputs import OutputCheck, unrepeatable
from harness.quality.ties import Selection, rankings
from harness.worker.tensors import write

RAMP = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
RNG = np.random.default_rng(0)


@pytest.fixture
def stored(tmp_path):
    names = itertools.count()

    def stored(arrays):
        arrays = arrays if isinstance(arrays, list) else [arrays]
        return tensors_in(tmp_path, [write("y", a, tmp_path / str(next(names))) for a in arrays])

    return stored


@pytest.fixture
def check(stored):
    def check(found, expected, tolerance=1e-3, exact=True, random=None):
        return OutputCheck(random).add(stored(found), stored(expected)).result(tolerance, exact)

    return check


def test_figures_worked_out_by_hand(check):
    result = check(np.float32([[3, 4], [0, 1]]), np.float32([[4, 3], [0, 1]]), tolerance=1)
    assert result.error == pytest.approx((2 / 26) ** 0.5)
    assert result.cosine == pytest.approx(25 / 26)
    assert (result.top1_agreement, result.mismatch) == (0.5, None)


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_the_error_is_relative(check, scale):
    assert check(RAMP * scale * 1.0005, RAMP * scale).mismatch is None
    assert "relative error of 0.002" in check(RAMP * scale * 1.002, RAMP * scale).mismatch


def test_a_fault_in_the_last_piece_of_a_large_output_is_found(check):
    expected = np.linspace(0, 1, 600_000, dtype=np.float32)
    assert check(np.append(expected[:-1], np.float32(5)), expected).mismatch


@pytest.mark.parametrize(
    ("found", "expected", "says"),
    [
        (RAMP.T, RAMP, "shape [3, 2], not [2, 3]"),
        (RAMP * np.nan, RAMP, "NaN"),
        ([RAMP], [RAMP, RAMP], "1 outputs where the reference has 2"),
        ([RAMP, RAMP * 2], [RAMP, RAMP], "relative error of 1"),
        (np.int64([2**60, 1]), np.int64([2**60 + 1, 1]), "1 of 2 integers"),
        (np.array([True, False]), np.array([True, True]), "1 of 2"),
        (np.array(["a", "b"]), np.array(["a", "c"]), "other strings"),
        (RAMP, RAMP * 0, "not zero"),
    ],
)
def test_mismatches(check, found, expected, says):
    assert says in check(found, expected).mismatch


def test_lower_precisions_may_flip_a_share_of_integers(check):
    expected = np.arange(100)
    found = np.where(expected == 7, 8, expected)
    assert check(found, expected, 0.02, exact=False).error == 0.01
    assert check(found, expected, 0.005, exact=False).mismatch


@pytest.mark.parametrize(
    ("reference", "says"),
    [
        (RAMP[:0], "empty"),
        (RAMP * 0, "constant"),
        (RAMP**0, "constant"),
        ([RAMP, RAMP * np.nan], "NaN"),
    ],
)
def test_a_reference_that_proves_nothing(check, reference, says):
    result = check(reference, reference)
    assert (result.error, result.mismatch) == (None, None)
    assert says in result.unchecked


def test_one_constant_output_or_a_lone_number_is_still_checked(check):
    assert check([RAMP, RAMP * 0], [RAMP, RAMP * 0]).error == 0
    assert check(np.array(2.5), np.array(2.5)).error == 0


@pytest.mark.parametrize("masked", [1, 50, 990])
@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, 1e9, np.finfo(np.float32).min, -np.inf, np.inf])
def test_a_mask_hides_no_error_and_must_be_in_its_place(check, fill, masked):
    scores = np.random.default_rng(1).uniform(-1, 1, 1000).astype(np.float32)
    mask = np.arange(1000) < masked
    expected = np.where(mask, np.float32(fill), scores)
    assert check(expected, expected).error == 0
    off = check(np.where(mask, expected, scores * 1.1), expected)
    assert (off.error, bool(off.mismatch)) == (pytest.approx(0.1, rel=1e-4), True)
    assert check(np.roll(expected, 1), expected, 0.02, exact=False).mismatch


def test_masks_of_several_sizes_and_a_few_huge_values_are_each_set_apart(check):
    huge = np.float32([-np.inf, -2e9, *[-1e9] * 20, 3e6, 7e6, -1e4])
    expected = np.append(huge, RAMP)
    assert check(np.append(huge, RAMP * 2), expected).error == 1
    assert check(np.where(expected == 7e6, 6e6, expected), expected).mismatch


@pytest.mark.parametrize("lowered", [-np.inf, -65504, -1e4])
def test_a_lower_precision_may_saturate_a_mask_and_nothing_else(check, lowered):
    assert check(np.append(RAMP, lowered), np.append(RAMP, -1e9), 0.02, exact=False).error == 0
    overflowed = check(np.append(RAMP, [np.inf] * 2), np.append(RAMP, [1e6, 1e7]), 0.02, False)
    assert "infinity" in overflowed.mismatch


def test_the_largest_float_stands_for_infinity(check):
    lowest = np.finfo(np.float32).min
    assert check(np.append(RAMP, lowest), np.append(RAMP, np.float32(-np.inf))).error == 0


@pytest.mark.parametrize(
    "expected",
    [
        np.float32([1, 1e-7, 1e-9]),  # a confident softmax
        RNG.uniform(200, 900, (8, 8)) * (1 - np.eye(8)) + 1e-6 * np.eye(8),  # distances
        RNG.standard_normal(1000) * 1e4,
    ],
)
def test_ordinary_outputs_have_their_plain_relative_error(check, expected):
    found = expected + np.abs(expected).max() * 1e-6
    plain = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert check(found, expected).error == pytest.approx(plain, rel=1e-4)


def test_the_rest_of_an_output_with_a_nan_is_still_checked(check):
    expected = np.append(RAMP, np.nan)
    assert check(np.append(RAMP * 2, np.nan), expected).mismatch
    right = check(np.append(RAMP, 0), expected)
    assert (right.error, "NaN in 1 of 7" in right.unchecked) == (0, True)


def test_a_few_labels_may_flip_but_no_large_integer_may_differ(check):
    labels = RNG.integers(0, 21, 10**6)
    flipped = np.append((labels[:2] + 5) % 21, labels[2:])
    assert check(flipped, labels).model_dump(include={"error", "mismatch"}) == {
        "error": 2e-6,
        "mismatch": None,
    }
    assert check((labels + 1) % 21, labels).mismatch
    wrapped = check(np.append(labels, 10**10 % 2**32), np.append(labels, 10**10))
    assert "1 of 1,000,001" in wrapped.mismatch


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
def test_pixels_may_be_off_by_one_and_no_more(check, dtype):
    pixels = RNG.integers(0, 250, (3, 8, 8)).astype(dtype)
    assert check(pixels + (pixels % 2), pixels).error == 0
    assert check(pixels + 2, pixels).mismatch
    assert check(pixels % 5 + 1, pixels % 5).mismatch  # these are labels


@pytest.mark.parametrize(
    ("indices", "says"),
    [([1, 3], None), ([3, 1], None), ([1, 2], "error"), ([1, 1], "twice"), ([1, 4], "range")],
)
def test_top_k_may_break_a_tie_either_way(stored, tmp_path, indices, says):
    scores, order = np.float32([[0, 5, 1, 5], [9, 8, 0, 0]]), np.int64([[1, 3, 2, 0], [0, 1, 2, 3]])
    expected = stored(order[:, :2].astype(np.int32))
    ties = rankings([Selection(scores, order, -1, True)], expected, tmp_path)
    check = OutputCheck().add(stored(np.int32([indices, [0, 1]])), expected, ties)
    mismatch = check.result(1e-3, True).mismatch
    assert says in mismatch if says else mismatch is None


def test_a_random_output_is_left_out_and_the_others_are_checked(check, stored):
    first, again = [RAMP, RAMP, RAMP], [RAMP + 1, RAMP * (1 + 1e-7), RAMP[:1]]
    assert unrepeatable(stored(first), stored(again)) == {0, 2}
    random = dict.fromkeys([0, 2], "is random")
    partly = check(again, first, random=random)
    assert (partly.error < 1e-6, partly.unchecked) == (True, "output y is random")
    assert check([RAMP, RAMP * 2, RAMP], first, random=random).mismatch
    assert "NaN" in check([RAMP * np.nan, RAMP, RAMP], first, random=random).mismatch


@pytest.mark.parametrize("transposed", [False, True])
def test_boxes_in_pixels_do_not_hide_the_scores_beside_them(check, transposed):
    scales = np.float32([640] * 4 + [1] * 3)
    expected = np.random.default_rng(0).random((1, 50, 7), np.float32) * scales
    pair = [expected * (scales > 1), expected]
    found, expected = (array.transpose(0, 2, 1).copy() if transposed else array for array in pair)
    assert check(found, expected, tolerance=0.4, exact=False).error == 1
    assert check(expected * 1.1, expected, tolerance=0.4, exact=False).mismatch is None
