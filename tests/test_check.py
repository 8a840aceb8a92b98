"""The output check can fail, and knows when it proves nothing."""

import itertools

import numpy as np
import pytest

from harness.orchestrator.measuring.check import check_outputs
from harness.orchestrator.preparing.reference import tensors_in
from harness.worker.tensors import write

RAMP = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def check(tmp_path):
    names = itertools.count()

    def stored(arrays):
        arrays = arrays if isinstance(arrays, list) else [arrays]
        return tensors_in(tmp_path, [write("y", a, tmp_path / str(next(names))) for a in arrays])

    def check(found, expected, tolerance=1e-3, exact=True):
        return check_outputs([stored(found)], [stored(expected)], tolerance, exact)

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
