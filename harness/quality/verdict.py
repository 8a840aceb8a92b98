"""The one verdict on quality: `kept`, `lost` or `unproven`. docs/data.md gives its rules."""

import math
from collections.abc import Sequence

import numpy as np

from harness.datamodel import Interval
from harness.quality.intervals import ALPHA, least_share, resampled, tango, z_score
from harness.quality.records import (
    PERPLEXITY_RISE,
    TOLERANCES,
    WER,
    Classes,
    ClassLoss,
    Loss,
    Quality,
    Scores,
    Verdict,
)

EXACT = TOLERANCES["fp32"]
FEWEST_SMOOTH_SAMPLES = 30
LABELS_MISFIT = "the reference is hardly better than chance: check the labels and the preprocessing"
_MAE = "mae"
_ROUNDING = 1e-4  # a smaller drop in a smooth score is no loss
_LARGE_DROP = 0.05  # makes a lower precision a mismatch
_LARGE_RISE = 1  # in perplexity, likewise; a usual int4 of a small model stays below it
_LARGE_CLASS_DROP = 0.2
_ABSURD_WER = 0.75
_MOST_SAMPLES = 10**6


def judge(
    quality: Quality | None, exact: bool, max_drop: float, baseline: str = "the reference"
) -> Verdict:
    """Say whether a cell keeps the quality. `exact` is what `is_exact` says of it."""
    if quality is None or quality.loss is None:
        if exact:
            return Verdict("kept", f"its outputs match those of {baseline}")
        return Verdict("unproven", "its quality was not measured on data")
    name, reason = _judge_scores(quality, quality.loss, exact, max_drop, baseline)
    if not quality.labels_fit:
        reason = f"{labels_misfit(quality, baseline)}, so agreement decides: {reason}"
    return Verdict(name, reason)


def _judge_scores(
    quality: Quality, loss: Loss, exact: bool, max_drop: float, baseline: str
) -> Verdict:
    limit, (least, _) = f"{100 * max_drop:g}%", _assumed_interval(loss) or (-math.inf, math.inf)
    if least > max(max_drop, _ROUNDING):
        return Verdict("lost", f"{observed_loss(loss)}, and `max_drop` is {limit}")
    worst = quality.worst_class
    if worst and worst.least_drop > max(_LARGE_CLASS_DROP, 2 * max_drop):
        return Verdict(
            "lost",
            f"it loses class {worst.name}: it finds {worst.recall:.0%} of it, where {baseline} "
            f"finds {worst.reference_recall:.0%}, in {worst.samples:,.0f} samples",
        )
    if exact and least <= _ROUNDING:
        return Verdict("kept", f"its outputs match those of {baseline}, and it shows no loss")
    if loss.interval is None:
        return Verdict("unproven", "these results hold too little to judge it; measure it again")
    others = quality.unscored_error
    aside = f"; the outputs that are not scored have an error of {others:.2g}" if others else ""
    if loss.interval[1] <= max_drop:
        return Verdict("kept", _possible_loss(loss, loss.interval) + aside)
    interval = _assumed_interval(loss) or loss.interval
    if interval[1] <= max_drop:
        assuming = f"assuming that unseen samples are like these {loss.samples:,}"
        return Verdict("kept", f"{_possible_loss(loss, interval)}, {assuming}{aside}")
    if needed := samples_to_prove(loss, max_drop):
        more = f"about {needed:,} samples could prove it within {limit}"
        if not loss.binary and loss.samples < FEWEST_SMOOTH_SAMPLES:
            return Verdict("unproven", f"{observed_loss(loss)}, on too few samples; {more}")
        return Verdict("unproven", f"{_possible_loss(loss, interval)}; {more}")
    return Verdict("unproven", f"{observed_loss(loss)} on the data, and `max_drop` is {limit}")


def _assumed_interval(loss: Loss) -> Interval | None:
    """Smooth scores may stand for the unseen samples, once there are enough of them."""
    enough = loss.samples >= FEWEST_SMOOTH_SAMPLES
    return loss.interval_if_alike if loss.interval_if_alike and enough else loss.interval


def is_exact(
    error: float | None, tolerance: float | None, precision: str, lower_precision: str | None
) -> bool:
    """Say whether a cell computes in the model's own precision, and has the reference's outputs."""
    limit = tolerance if precision == "fp32" and tolerance is not None else EXACT
    return lower_precision is None and error is not None and error <= limit


def large_drop_reason(scores: Scores, max_drop: float) -> str | None:
    """Say why a lower precision is a mismatch, if its drop is proven to be that large."""
    quality = quality_of(scores, max_drop)
    assert quality.loss
    least, _ = _assumed_interval(quality.loss) or (0, 0)
    if least <= max(_LARGE_RISE if _is_rise(scores) else _LARGE_DROP, max_drop):
        return None
    if not quality.labels_fit:
        return f"{labels_misfit(quality)}, and {observed_loss(quality.loss)}"
    if quality.loss.metric != quality.metric or _is_rise(scores):
        return observed_loss(quality.loss)
    own = f"its {quality.metric} is {quality.score:.1%}"
    return f"{own}, against the reference's {quality.reference_score:.1%}"


def candidate_alphas(candidates: Sequence[Scores], in_turn: bool) -> list[float]:
    """Share the chance of a false pass, 5% in all, among candidates scored on the same samples.

    With `in_turn`, more are tried until one passes, so the earlier ones cannot know their number.
    Candidates with the very same results are one test.
    """
    results = [(c.lost, c.gained, c.changed, c.by_sample and c.by_sample.score) for c in candidates]
    distinct = [result for at, result in enumerate(results) if result not in results[:at]]
    places = [1 + distinct.index(result) for result in results]
    return [2 * ALPHA / (n * (n + 1) if in_turn else max(2, len(distinct))) for n in places]


def quality_of(
    scores: Scores, max_drop: float, unscored_error: float | None = None, alpha: float = ALPHA
) -> Quality:
    """Compute a cell's quality, with all that `judge` needs at any `max_drop`."""
    count, fit = scores.samples, labels_fit(scores)
    drop = _loss(scores, by_labels=True, alpha=ALPHA)
    loss = drop if fit and alpha == ALPHA else _loss(scores, fit, alpha)
    interval = drop.interval or _tango_of_sums(scores, scores.lost, scores.gained, ALPHA)
    assumed = _assumed_interval(drop)
    if assumed and loss.interval and loss.interval[1] > max_drop:
        interval = assumed  # the samples are too few to rule out an unseen failure
    if fit and scores.also_bounded:  # both must hold, so the one with the higher bound decides
        other = _loss(scores.also_bounded, by_labels=True, alpha=alpha)
        loss = max(loss, other, key=lambda found: (_assumed_interval(found) or (0, 1))[1])
    score = (scores.reference - scores.lost + scores.gained) / count
    reference = scores.reference / count
    if _is_wer(scores):
        score, reference = 1 - score, 1 - reference
    elif _is_rise(scores):
        score, reference = _rise(1 - score), _rise(1 - reference)
    worst_drop = None
    if scores.by_sample and not (scores.binary or scores.pooled):
        worst_drop = float(np.subtract(scores.by_sample.reference, scores.by_sample.score).max())
        worst_drop = _rise(worst_drop) if _is_rise(scores) else worst_drop
    return Quality(
        metric=scores.metric,
        samples=count,
        score=score,
        task=scores.task,
        scores=scores.scores | {scores.metric: score},
        reference_scores=scores.reference_scores | {scores.metric: reference},
        reference_score=reference,
        drop=drop.value,
        drop_interval=interval,
        changed=scores.changed / count,
        worse=scores.lost / count,
        labels_fit=fit,
        loss=loss,
        worst_class=_worst_class(
            scores.by_label if fit and scores.has_labels else scores.by_answer
        ),
        worst_sample=scores.worst_sample if worst_drop else None,
        worst_sample_drop=worst_drop,
        unscored_error=unscored_error,
    )


def labels_fit(scores: Scores) -> bool:
    """Say whether the reference does clearly better than chance, so that a loss would show."""
    reference = scores.reference / scores.samples
    if _is_wer(scores):
        return 1 - reference < _ABSURD_WER
    if scores.custom or (chance := scores.chance) is None:
        return True
    chance = min(1, max(0, chance))
    noise = 2.5 * math.sqrt(chance * (1 - chance) / (scores.distinct or scores.samples))
    margin = max(0.05 * (1 - chance), 0.2 * min(chance, 1 - chance), min(noise, (1 - chance) / 2))
    return reference > chance + margin


def labels_misfit(quality: Quality, baseline: str = "the reference") -> str:
    score = f"{quality.reference_score:.1%}"
    if quality.metric == WER:
        return f"the transcripts do not fit, since {baseline} has a word error rate of {score}"
    return f"the labels do not fit, since {baseline} is hardly better than chance, at {score}"


def _is_wer(scores: Scores) -> bool:
    return scores.metric == WER and not scores.custom


def _is_rise(scores: Scores) -> bool:
    return scores.metric == PERPLEXITY_RISE and not scores.custom


def _rise(divergence: float) -> float:
    return math.expm1(min(divergence, 100))


def _loss(scores: Scores, by_labels: bool, alpha: float) -> Loss:
    lost, gained = (scores.lost, scores.gained) if by_labels else (scores.changed, 0)
    interval: Interval | None = _tango_of_sums(scores, lost, gained, alpha)
    alike, samples = None, scores.by_sample
    if samples and not scores.binary:
        drops = np.subtract(samples.reference, samples.score) if by_labels else samples.changed
        drops, ones = np.asarray(drops), np.ones(len(drops))
        frequencies = np.array(samples.frequency or ones)
        frequencies *= (scores.distinct or len(drops)) / frequencies.sum()
        weights = np.array(samples.length or ones), frequencies
        best = -1 if by_labels and scores.has_labels else 0
        low, mean, high = float(drops.min()), float(drops.mean()), float(drops.max())
        possible = min(best, low), max(1, high)
        # An unseen sample is like these if it lies at most twice as far out as any of them.
        likely = max(possible[0], 2 * low - mean), min(possible[1], 2 * high - mean)
        interval, alike = (resampled(drops, *weights, ends, alpha) for ends in (possible, likely))
    elif not scores.binary and scores.changed and scores.metric in ("accuracy", "agreement", WER):
        interval = None  # they are weighted by their lengths, which release 0.2 did not store
    value = (lost - gained) / scores.samples
    if _is_rise(scores):
        value = _rise(value)
        interval, alike = (ends and (_rise(ends[0]), _rise(ends[1])) for ends in (interval, alike))
    return Loss(
        metric=scores.metric if by_labels else "agreement",
        value=value,
        worse=lost / scores.samples,
        samples=scores.distinct or scores.samples,
        binary=alike is None,
        alpha=alpha,
        interval=interval,
        interval_if_alike=alike,
    )


def _tango_of_sums(scores: Scores, lost: float, gained: float, alpha: float) -> Interval:
    count = scores.samples
    share = (scores.distinct or count) / count
    low, high = tango(min(count, lost) * share, min(count, gained) * share, count * share, alpha)
    return low if scores.has_labels else max(0, low), max(high, (lost - gained) / count)


def _worst_class(classes: Classes) -> ClassLoss | None:
    losses = [
        ClassLoss(**dict(found), least_drop=least_share(drop, found.samples, ALPHA / classes.count))
        for found in classes.recalls
        if (drop := found.reference_recall - found.recall) > _LARGE_CLASS_DROP
    ]
    return max(losses, key=lambda loss: loss.least_drop, default=None)


def observed_loss(loss: Loss) -> str:
    """As in "its accuracy is 2.0 points lower"."""
    if loss.metric == "agreement":
        return f"it changes {loss.value:.1%} of the answers"
    if loss.metric == _MAE:
        return f"its mean absolute error rises by {loss.value:.1%} of the labels' deviation"
    if loss.metric == PERPLEXITY_RISE:
        return f"its perplexity {'rises' if loss.value >= 0 else 'falls'} by {abs(loss.value):.1%}"
    direction = "higher" if (loss.metric == WER) == (loss.value >= 0) else "lower"
    return f"its {loss.metric} is {100 * abs(loss.value):.1f} points {direction}"


def _possible_loss(loss: Loss, interval: Interval) -> str:
    most = f"{math.ceil(max(0, 1000 * interval[1] - 1e-6)) / 10:.1f}"
    several = ", allowing for the other candidates" if loss.alpha < ALPHA else ""
    if loss.metric == "agreement":
        return f"it may change up to {most}% of the answers{several}"
    if loss.metric == _MAE:
        return (
            f"its mean absolute error may rise by up to {most}% of the labels' deviation{several}"
        )
    if loss.metric == PERPLEXITY_RISE:
        return f"its perplexity may rise by up to {most}%{several}"
    if loss.metric == WER:
        return f"its word error rate may rise by up to {most} points{several}"
    return f"it may lose up to {most} points of {loss.metric}{several}"


def predicted_bound(loss: Loss, count: float, benefit: float = 0) -> float:
    """Predict the interval's upper end on `count` samples.

    What was seen gets the `benefit` of so many standard errors. A gain is taken for chance.
    """
    half_width = (loss.interval_if_alike or loss.interval or (0, 1))[1] - loss.value
    error = benefit * half_width / z_score(loss.alpha)
    if not loss.binary:
        bound = max(0, loss.value - error) + half_width * math.sqrt(loss.samples / count)
        return bound if count >= FEWEST_SMOOTH_SAMPLES else math.inf
    better = min(loss.worse, loss.worse - loss.value)
    worse = max(loss.worse - error, better)
    return tango(worse * count, better * count, count, loss.alpha)[1]


def samples_to_prove(loss: Loss, max_drop: float) -> int | None:
    """Estimate how many samples would prove the quality, at the drop that was seen."""
    count = float(loss.samples if loss.binary else max(loss.samples, FEWEST_SMOOTH_SAMPLES))
    while predicted_bound(loss, count) > max_drop:
        if (count := count * 1.05) > _MOST_SAMPLES:
            return None
    step = 10 ** max(0, len(str(round(count))) - 2)
    return int(math.ceil(count / step) * step)


def samples_without_a_change(max_drop: float) -> int | None:
    """Return how many right-or-wrong answers must all stay the same to prove `max_drop`."""
    return math.ceil(z_score(ALPHA) ** 2 * (1 - max_drop) / max_drop) if max_drop else None
