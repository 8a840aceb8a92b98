"""Intervals for a drop in quality. `alpha` is the chance that the truth lies beyond one end."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from harness.datamodel import Interval
from harness.protocol.tensors import Array

ALPHA = 0.025


def z_score(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha)


def tango(lost: float, gained: float, count: float, alpha: float = ALPHA) -> Interval:
    """Return Tango's score interval of (lost - gained) / count, for right-or-wrong answers."""
    z, seen = z_score(alpha), (lost - gained) / count

    def is_plausible(drop: float) -> bool:
        linear = (2 * count - lost + gained) * drop - lost - gained
        constant = -gained * drop * (1 - drop)
        share = (math.sqrt(max(0, linear**2 - 8 * count * constant)) - linear) / (4 * count)
        variance = count * (2 * share + drop * (1 - drop))
        return abs(lost - gained - count * drop) <= z * math.sqrt(max(variance, 1e-300))

    return _boundary(is_plausible, seen, -1), _boundary(is_plausible, seen, 1)


def resampled(
    drops: Array, lengths: Array, frequencies: Array, extremes: Interval, alpha: float = ALPHA
) -> Interval:
    """Return an interval for the mean of paired drops that are weighted by their lengths.

    It is the Bayesian bootstrap with one more sample, which is as long as any and has one of the
    `extremes` as its drop. Without that, rare and heavy losses would be missed too often.
    `frequencies` add up to the number of distinct samples.
    """
    return (
        -_upper_bound(-drops, lengths, frequencies, -extremes[0], alpha),
        _upper_bound(drops, lengths, frequencies, extremes[1], alpha),
    )


def _upper_bound(
    drops: Array, lengths: Array, frequencies: Array, extreme: float, alpha: float
) -> float:
    seen, z = float(np.average(drops, weights=lengths * frequencies)), z_score(alpha)
    drops, lengths = np.append(drops, extreme), np.append(lengths, lengths.max())
    frequencies = np.append(frequencies, 1)

    def is_plausible(mean: float) -> bool:
        """A resample's weighted sum is one of gamma variables, whose three moments suffice."""
        terms = lengths * (drops - mean)
        if not (deviation := math.sqrt(frequencies @ terms**2)):
            return False
        skew = max(1e-6, 2 * (frequencies @ (terms / deviation) ** 3))
        quantile = 2 / skew * ((1 + skew * z / 6 - skew**2 / 36) ** 3 - 1)  # Wilson and Hilferty's
        return bool(frequencies @ terms + quantile * deviation > 0)

    return _boundary(is_plausible, seen, extreme)


def least_share(seen: float, count: float, alpha: float) -> float:
    """Return Chernoff's lower bound for a mean of values from 0 to 1. It holds for a few too."""

    def is_plausible(share: float) -> bool:
        pairs = (seen, share), (1 - seen, 1 - share)
        divergence = sum(a * math.log(a / b) for a, b in pairs if a > 0)
        return count * divergence <= -math.log(alpha)

    return _boundary(is_plausible, seen, 0) if seen > 0 else 0


def _boundary(is_plausible: Callable[[float], bool], inside: float, outside: float) -> float:
    """Find by bisection where plausible values end."""
    for _ in range(40):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
    return inside
