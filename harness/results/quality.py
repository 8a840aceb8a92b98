"""Quality on a model's data: how much a cell loses against the reference, and how surely."""

import math
from statistics import NormalDist

from harness.results.cells import Interval, Quality
from harness.results.records import Scores

EXACT = 1e-3  # fp32's tolerance: a cell that stays within it loses nothing
WER = "wer"  # the one metric that is better when lower; its sums are of 1 less the rate
_RUINOUS = 0.05
_Z = NormalDist().inv_cdf(0.975)
_MOST_SAMPLES = 10**6
_WITHOUT_LABELS = ("agreement", "cosine")


def quality_of(scores: Scores) -> Quality:
    count, drop = scores.samples, (scores.lost - scores.gained) / scores.samples
    share = (scores.distinct or count) / count
    lost, gained = (min(count, each) * share for each in (scores.lost, scores.gained))
    low, high = paired_interval(lost, gained, count * share)
    score, reference = (
        (scores.reference - scores.lost + scores.gained) / count,
        scores.reference / count,
    )
    if scores.metric == WER:
        score, reference, high = 1 - score, 1 - reference, max(high, drop)
    return Quality(
        metric=scores.metric,
        samples=count,
        score=score,
        reference_score=reference,
        drop=drop,
        drop_interval=(max(0, low) if scores.metric in _WITHOUT_LABELS else low, high),
        changed=scores.changed / count,
        worse=scores.lost / count,
    )


def worse_by(quality: Quality) -> str:
    """As in "its accuracy is 2.0 points lower"."""
    direction = "higher" if quality.metric == WER else "lower"
    return f"its {quality.metric} is {100 * quality.drop:.1f} points {direction}"


def meets(quality: Quality | None, error: float | None, max_drop: float) -> bool:
    """Whether a cell may be recommended. One whose quality was not measured may."""
    exact = error is not None and error <= EXACT
    return quality is None or exact or quality.drop_interval[1] <= max_drop


def ruinous(scores: Scores) -> str | None:
    """Why the cell is a mismatch, if it is."""
    found = quality_of(scores)
    if found.drop_interval[0] <= _RUINOUS:
        return None
    own = f"its {found.metric} is {found.score:.1%}"
    return f"{own}, against the reference's {found.reference_score:.1%}"


def samples_to_prove(quality: Quality, max_drop: float) -> int | None:
    """About how many would bring the interval inside `max_drop`, at the drop that was seen."""
    worse = quality.worse
    better = min(worse, worse - quality.drop)  # a gain is taken for chance
    count = float(quality.samples)
    while paired_interval(worse * count, better * count, count)[1] > max_drop:
        if (count := count * 1.05) > _MOST_SAMPLES:
            return None
    return int(float(f"{count:.2g}"))


def samples_without_a_change(max_drop: float) -> int | None:
    """How many must all keep their answer, for the interval to lie inside `max_drop`."""
    return math.ceil(_Z**2 * (1 - max_drop) / max_drop) if max_drop else None


def likely_to_meet(quality: Quality, max_drop: float, count: int) -> bool:
    """On so many other samples. What was seen gets the benefit of one standard error."""
    better, error = quality.worse - quality.drop, (quality.drop_interval[1] - quality.drop) / _Z
    worse = max(quality.worse - error, min(better, quality.worse))
    return paired_interval(worse * count, min(better, worse) * count, count)[1] <= max_drop


def paired_interval(lost: float, gained: float, count: float) -> Interval:
    """Tango's 95% score interval of (lost - gained) / count. It stays honest when few differ."""

    def statistic(drop: float) -> float:
        linear = (2 * count - lost + gained) * drop - lost - gained
        constant = -gained * drop * (1 - drop)
        share = (math.sqrt(max(0, linear**2 - 8 * count * constant)) - linear) / (4 * count)
        variance = count * (2 * share + drop * (1 - drop))
        return abs(lost - gained - count * drop) / math.sqrt(max(variance, 1e-300))

    def end(outside: float) -> float:
        inside = (lost - gained) / count
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (inside, middle) if statistic(middle) > _Z else (middle, outside)
        return inside

    return end(-1), end(1)
