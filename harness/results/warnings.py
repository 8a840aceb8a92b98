"""Warnings and notes. The thresholds lie beyond what a shared, drifting machine does by itself."""

import math
from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import fmean, median

import numpy as np

from harness.protocol.load import SAMPLES_FOR
from harness.quality.records import BITS
from harness.results.figures import MeasuredRuns
from harness.results.records import CellWarning, Machine, TargetInfo, Trial, Workload
from harness.stats.percentiles import Floats

_SLICES = 10  # a long trial is judged by the medians of this many stretches
_LEAK_BYTES = 4 * 2**20


def warnings_of(
    measured: Sequence[MeasuredRuns],
    spec: TargetInfo,
    workload: Workload | None,
    machine: Machine | None,
) -> list[CellWarning]:
    trials = [each.trial for each in measured]
    found = (
        None if spec.scenario.under_load else _not_warmed_up(measured),
        _noisy(measured, spec.scenario.under_load),
        _overloaded(trials, spec),
        _busy_machine(trials, machine),
        _power_saving(trials),
        _memory_growth(trials),
        _cpu_fallback(trials[-1]),
        _unchecked_output(trials),
        _emulated_precision(trials[-1], spec, workload),
        *(workload.warnings if workload else []),
    )
    return [warning for warning in found if warning]


def notes_of(trials: Sequence[Trial], spec: TargetInfo, workload: Workload | None) -> list[str]:
    found = list(dict.fromkeys(note for trial in trials for note in trial.notes))
    actual, count = trials[-1].actual, sum(len(trial.samples_ns) for trial in trials)
    missing = [f"{name} needs {least:,}" for name, least in SAMPLES_FOR.items() if count < least]
    if missing and spec.rate and not any(trial.overloaded for trial in trials):
        remedy = "raise `duration` or `trials`"
        found.append(f"{count:,} requests were served, and {', '.join(missing)}; {remedy}")
    if actual.undelegated:
        found.append(f"operators outside the delegate: {_counted(actual.undelegated)}")
    if made := trials[-1].generated:
        cache = f"; the cache is {actual.cache_precision}" if actual.cache_precision else ""
        found.append(f"the route is {made.route}{cache}")
    if spec.precision == "fp32" and _lower(actual.default_precision, "fp32"):
        found.append(
            f"left to itself the runtime would compute in {actual.default_precision}; "
            "`precision: auto` measures that"
        )
    lowered = _lower(actual.precision, "fp32") or _lower(spec.precision, "fp32")
    if workload and workload.random_weights and lowered:
        found.append("the weights are random, so the error predicts nothing about accuracy")
    return found


def _with_figure(code: str, template: str, figure: str, remedy: str) -> CellWarning:
    """A warning whose footnote several cells can share, with the range of their figures."""
    message = template.format(figure)
    return CellWarning(code=code, message=message, remedy=remedy, template=template, figure=figure)


def _lower(precision: str | None, than: str | None) -> bool:
    return precision in BITS and than in BITS and BITS[precision] < BITS[than]


def _not_warmed_up(measured: Sequence[MeasuredRuns]) -> CellWarning | None:
    """Drift makes trends too, but not the same one in every process."""
    trends = [_trend(each.cycles_ms) for each in measured if len(each.total) >= 6]
    if not trends:
        return None
    change = median(change for change, _ in trends)
    least_change, least_order = (1.15, 0.55) if len(trends) >= 3 else (1.5, 0.8)
    orders = [math.copysign(1, change) * order for _, order in trends]
    if abs(change) < math.log(least_change) or median(orders) < least_order:
        return None
    if sum(order > least_order / 2 for order in orders) < 0.75 * len(orders):
        return None
    direction = "longer" if change > 0 else "less"
    return _with_figure(
        "not_settled",
        f"the later measured runs take {{}}% {direction} than the earlier ones",
        f"{100 * abs(math.expm1(change)):.0f}",
        "raise `runs`, so that the warm-up is longer; if they slow down, check cooling",
    )


def _trend(times: Floats) -> tuple[float, float]:
    """The log of the later half over the earlier half, and Kendall's tau against time."""
    values = times.tolist()
    size = max(1, len(values) // _SLICES)
    slices = [median(values[at : at + size]) for at in range(0, len(values) - size + 1, size)]
    half = len(slices) // 2
    earlier, later = median(slices[:half]), median(slices[-half:])
    signs = [(b > a) - (b < a) for a, b in combinations(slices, 2)]
    return math.log(later / earlier) if earlier and later else 0, sum(signs) / len(signs)


def _noisy(measured: Sequence[MeasuredRuns], under_load: bool) -> CellWarning | None:
    means = [each.mean_ms for each in measured]
    scatter = median(float(each.cycles_ms.std()) / each.mean_ms for each in measured)
    if scatter > (0.5 if len(measured) >= 3 else 0.75) and not under_load:
        template = "the measured runs scatter by {}% of their mean"
        figure = f"{100 * scatter:.0f}"
    elif np.log(means).std() > 0.4:
        template = "its slowest trial took {} times its fastest"
        figure = f"{max(means) / min(means):.1f}"
    else:
        return None
    length = "`duration`" if under_load else "`runs`, `average_last`"
    remedy = f"close other programs, or raise {length} and `trials`"
    return _with_figure("noisy", template, figure, remedy)


def _overloaded(trials: Sequence[Trial], spec: TargetInfo) -> CellWarning | None:
    if not any(trial.overloaded for trial in trials):
        return None
    service_ms = fmean(trial.pacing.service_ms for trial in trials if trial.pacing)
    if spec.max_p99:
        template = f"no rate keeps p99 within {spec.max_p99:g} ms; serving a request takes {{}} ms"
        return _with_figure("overloaded", template, f"{service_ms:.3g}", "raise `max_p99`")
    most = 1000 * spec.scenario.clients / service_ms
    return _with_figure(
        "overloaded",
        "it serves about {} requests a second at most, and its queue grew without end",
        f"{float(f'{most:.3g}'):g}",
        "lower `rate`, or find the highest with `rate: max`",
    )


def _busy_machine(trials: Sequence[Trial], machine: Machine | None) -> CellWarning | None:
    loads = [trial.other_load for trial in trials if trial.other_load is not None]
    limit = max(0.5, 0.1 * machine.usable_cpus) if machine else 0.5
    busy = [load for load in loads if load >= limit]
    if not busy or len(busy) < len(loads) / 3:
        return None
    template, figure = "other programs kept {} CPUs busy meanwhile", f"{median(busy):.1f}"
    return _with_figure("busy_machine", template, figure, "stop them and measure again")


def _power_saving(trials: Sequence[Trial]) -> CellWarning | None:
    if state := next((trial.power_saving for trial in trials if trial.power_saving), None):
        return CellWarning(
            code="power_saving",
            message=f"the machine was saving power ({state})",
            remedy="plug it in and choose the power mode that it will have in production",
        )
    return None


def _memory_growth(trials: Sequence[Trial]) -> CellWarning | None:
    growth = median(_steady_growth(trial.rss_trace) for trial in trials)
    if growth < _LEAK_BYTES:
        return None
    return _with_figure(
        "memory_growth",
        "memory climbs with the runs, by {} MB in a trial",
        f"{growth / 1e6:.0f}",
        "raise `runs` to see whether it levels off; if not, the model or runtime leaks",
    )


def _steady_growth(trace: list[int]) -> int:
    """A leak grows in every quarter. An arena grows at first, or in a step, and then stays."""
    if len(trace) < 4:
        return 0
    marks = [trace[(len(trace) - 1) * quarter // 4] for quarter in (1, 2, 3, 4)]
    growth = marks[-1] - marks[0]
    return growth if all(b - a > growth / 8 for a, b in pairwise(marks)) else 0


def _counted(operators: dict[str, int]) -> str:
    commonest = sorted(operators.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{count} {kind}" for kind, count in commonest[:5])
    return f"{sum(operators.values())} ({listed}{', ...' if commonest[5:] else ''})"


def _cpu_fallback(trial: Trial) -> CellWarning | None:
    operators = trial.actual.cpu_operators
    if not operators or trial.actual.device == "cpu":
        return None
    return CellWarning(
        code="cpu_fallback",
        message=f"operators left on the CPU: {_counted(operators)}",
        remedy="`harness profile` shows what they cost; shape arithmetic there is harmless",
    )


def _unchecked_output(trials: Sequence[Trial]) -> CellWarning | None:
    if check := next((trial.check for trial in trials if trial.check.unchecked), None):
        what = "the output" if check.error is None else "a part of the output"
        return CellWarning(
            code="unchecked_output",
            message=f"{what} was not checked: {check.unchecked}",
            remedy=check.remedy
            or "give real inputs with `file` or `images`, or a valid `range` or `value`",
        )
    return None


def _emulated_precision(
    trial: Trial, spec: TargetInfo, workload: Workload | None
) -> CellWarning | None:
    computed = trial.actual.compute_precision or trial.actual.precision
    # Of a quantised file, a CPU's runtime may name only the precision of the layers left in floats.
    quantised_file = workload is not None and workload.precision == "int8"
    if (quantised_file and spec.device == "cpu") or not _lower(spec.precision, computed):
        return None
    return CellWarning(
        code="emulated_precision",
        message=f"this device computes {spec.precision} in {computed}",
        remedy=f"expect no gain here; measure on a device that has {spec.precision}",
    )
