"""Find a cell's warnings and notes. The thresholds lie beyond a shared machine's usual drift."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from statistics import fmean, median

import numpy as np

from harness import messages
from harness.protocol.load import SAMPLES_FOR, limits_of
from harness.quality.records import BITS
from harness.results.figures import MeasuredRuns
from harness.results.records import CellWarning, Machine, TargetInfo, Trial, WorkloadRecord
from harness.stats.percentiles import Floats

_SLICES = 10  # a long trial is judged by the medians of this many stretches
_LATE_MS, _BUSY_CLIENT = 10, 0.5
_LEAK_BYTES = 4 * 2**20
_THROTTLED = 0.1


def warnings_of(
    measured: Sequence[MeasuredRuns],
    spec: TargetInfo,
    workload: WorkloadRecord | None,
    machine: Machine,
) -> list[CellWarning]:
    trials = [runs.trial for runs in measured]
    quiet = [runs for runs in measured if not runs.trial.was_disturbed(machine.usable_cpus)]
    warnings = (
        None if spec.load.under_load else _not_warmed_up(quiet or measured),
        _noisy(quiet or measured, spec.load.under_load),
        _overloaded(trials, spec),
        *_of_calls(measured),
        _busy_machine(trials, machine),
        _throttled(trials),
        _power_saving(trials),
        _memory_growth(trials),
        _cpu_fallback(trials[-1]),
        _slow_build(trials[-1]),
        _unchecked_output(trials),
        _unread_output(trials),
        _emulated_precision(trials[-1], spec, workload),
        *(workload.warnings if workload else []),
    )
    return [warning for warning in warnings if warning]


def notes_of(
    trials: Sequence[Trial], spec: TargetInfo, workload: WorkloadRecord | None
) -> list[str]:
    notes = list(dict.fromkeys(note for trial in trials for note in trial.notes))
    actual, count = trials[-1].actual, sum(len(trial.samples_ns) for trial in trials)
    missing = [f"{name} needs {least:,}" for name, least in SAMPLES_FOR.items() if count < least]
    is_short = spec.load.has_queue or (spec.load.under_load and spec.workload.uses_decoder)
    if missing and is_short and not any(trial.overloaded for trial in trials):
        notes.append(messages.TOO_FEW_REQUESTS.format(count=count, needs=", ".join(missing)))
    if spec.url:
        notes.append(messages.REMOTE)
    elif not (spec.on_cpu or all(trial.device_memory_bytes for trial in trials)):
        notes.append(messages.DEVICE_MEMORY_UNKNOWN)
    if actual.undelegated:
        notes.append(messages.UNDELEGATED.format(messages.counted(actual.undelegated)))
    if actual.instruction_sets:
        notes.append(messages.COMPILED_FOR.format(", ".join(actual.instruction_sets)))
    notes += spec.workload.notes(trials[-1])
    if spec.precision == "fp32" and _lower(actual.default_precision, "fp32"):
        notes.append(messages.LOWER_BY_DEFAULT.format(actual.default_precision))
    low_precision = _lower(actual.precision, "fp32") or _lower(spec.precision, "fp32")
    if workload and workload.random_weights and low_precision:
        notes.append(messages.RANDOM_WEIGHTS)
    if (rows := trials[-1].check.rows) and workload and workload.supplied_rows:
        notes.append(messages.ROWS_CHECKED.format(rows, workload.supplied_rows))
    return notes


def _warning(name: str, figure: str | None = None, **facts: object) -> CellWarning:
    """Build a warning. With a `figure`, cells can share a footnote that gives their range."""
    code, message, remedy = messages.WARNINGS[name]
    text = message.format(**facts)
    return CellWarning(
        code=code,
        message=text.format(figure) if figure else text,
        remedy=remedy.format(**facts),
        template=text if figure else None,
        figure=figure,
    )


def _lower(precision: str | None, than: str | None) -> bool:
    return precision in BITS and than in BITS and BITS[precision] < BITS[than]


def _not_warmed_up(measured: Sequence[MeasuredRuns]) -> CellWarning | None:
    """Warn if times trend the same way in most trials, which drift alone would not cause."""
    trends = [_trend(runs.cycles_ms) for runs in measured if len(runs.total) >= 6]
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
    return _warning("not_settled", f"{100 * abs(math.expm1(change)):.0f}", direction=direction)


def _trend(times: Floats) -> tuple[float, float]:
    """Return the log ratio of the later half to the earlier, and Kendall's tau against time."""
    values = times.tolist()
    size = max(1, len(values) // _SLICES)
    slices = [median(values[at : at + size]) for at in range(0, len(values) - size + 1, size)]
    half = len(slices) // 2
    earlier, later = median(slices[:half]), median(slices[-half:])
    signs = [(b > a) - (b < a) for a, b in combinations(slices, 2)]
    return math.log(later / earlier) if earlier and later else 0, sum(signs) / len(signs)


def _noisy(measured: Sequence[MeasuredRuns], under_load: bool) -> CellWarning | None:
    means = [runs.mean_ms for runs in measured]
    scatter = median(float(runs.cycles_ms.std()) / runs.mean_ms for runs in measured)
    length = "`duration`" if under_load else "`runs`, `average_last`"
    if scatter > (0.5 if len(measured) >= 3 else 0.75) and not under_load:
        return _warning("runs_scatter", f"{100 * scatter:.0f}", length=length)
    if np.log(means).std() > 0.4:
        return _warning("trials_scatter", f"{max(means) / min(means):.1f}", length=length)
    return None


def _overloaded(trials: Sequence[Trial], spec: TargetInfo) -> CellWarning | None:
    if not any(trial.overloaded for trial in trials):
        return None
    service_ms = fmean(trial.pacing.service_ms for trial in trials if trial.pacing)
    if spec.rate == "max":
        limits = limits_of(spec)
        within = " and ".join(f"{name} within {limit:g} ms" for name, limit in limits.items())
        keys = " or ".join(f"`max_{name}`" for name in limits)
        return _warning("no_rate_fits", f"{service_ms:.3g}", within=within, keys=keys)
    workers = trials[-1].pacing and trials[-1].pacing.workers
    most = 1000 * (workers or spec.load.clients) / service_ms
    if trials[-1].calls:  # a server's requests overlap in ways that we do not see
        most = fmean(t.pacing.achieved_rate for t in trials if t.pacing and t.overloaded)
    return _warning("overloaded", f"{float(f'{most:.3g}'):g}")


def _of_calls(measured: Sequence[MeasuredRuns]) -> Iterator[CellWarning]:
    """Warn where requests over HTTP failed, got less work than asked for, or waited for us."""
    if not (calls := [runs.trial.calls for runs in measured if runs.trial.calls]):
        return
    if failures := [own.first_failure for own in calls if own.failed]:
        failed, count = sum(own.failed for own in calls), sum(own.requests for own in calls)
        yield _warning("failed_requests", failed=failed, count=count, first=failures[0])
    for less in [own for own in calls if own.did_less][:1]:
        if less.tokens_made < 1:
            yield _warning("fewer_tokens", share=less.tokens_made)
        else:
            yield _warning("cached_prompt", share=less.prompt_tokens_cached)
    if abs((read := calls[-1].prompt_tokens_read or 1) - 1) > 0.1:
        yield _warning("other_prompt", ratio=read)
    usual_ms = median(float(np.median(runs.total)) for runs in measured)
    late, busy = median(c.lateness_ms for c in calls), median(c.client_busy for c in calls)
    if late > max(_LATE_MS, usual_ms / 2):
        yield _warning("client_late", f"{late:.0f}")
    elif busy > _BUSY_CLIENT:
        yield _warning("client_busy", f"{100 * busy:.0f}")


def _busy_machine(trials: Sequence[Trial], machine: Machine) -> CellWarning | None:
    """Warn of disturbed trials. The warning is withdrawn if they can be left out of the verdict."""
    loads = [trial.other_load or 0 for trial in trials if trial.was_disturbed(machine.usable_cpus)]
    return _warning("busy_machine", f"{median(loads):.1f}") if loads else None


def _throttled(trials: Sequence[Trial]) -> CellWarning | None:
    share = median(trial.throttled or 0 for trial in trials)
    return _warning("throttled", f"{100 * share:.0f}") if share >= _THROTTLED else None


def _power_saving(trials: Sequence[Trial]) -> CellWarning | None:
    state = next((trial.power_saving for trial in trials if trial.power_saving), None)
    return _warning("power_saving", state=state) if state else None


def _memory_growth(trials: Sequence[Trial]) -> CellWarning | None:
    growth = median(_steady_growth(trial.rss_trace) for trial in trials)
    return None if growth < _LEAK_BYTES else _warning("memory_growth", f"{growth / 1e6:.0f}")


def _steady_growth(trace: list[int]) -> int:
    """Return memory growth that lasts through every quarter, as a leak's does but no arena's."""
    if len(trace) < 4:
        return 0
    marks = [trace[(len(trace) - 1) * quarter // 4] for quarter in (1, 2, 3, 4)]
    growth = marks[-1] - marks[0]
    return growth if all(b - a > growth / 8 for a, b in pairwise(marks)) else 0


def _cpu_fallback(trial: Trial) -> CellWarning | None:
    operators = trial.actual.cpu_operators
    if not operators or trial.actual.device == "cpu":
        return None
    return _warning("cpu_fallback", operators=messages.counted(operators))


def _slow_build(trial: Trial) -> CellWarning | None:
    unused = trial.actual.unused_instruction_sets
    return _warning("slow_build", unused=", ".join(unused)) if unused else None


def _unchecked_output(trials: Sequence[Trial]) -> CellWarning | None:
    if not (check := next((trial.check for trial in trials if trial.check.unchecked), None)):
        return None
    part = "the output" if check.error is None else "a part of the output"
    warning = _warning("unchecked_output", part=part, why=check.unchecked)
    return warning.replace(remedy=check.remedy or warning.remedy)


def _unread_output(trials: Sequence[Trial]) -> CellWarning | None:
    mismatch = next(filter(None, (trial.check.unread_mismatch for trial in trials)), None)
    return _warning("unread_output", mismatch=mismatch) if mismatch else None


def _emulated_precision(
    trial: Trial, spec: TargetInfo, workload: WorkloadRecord | None
) -> CellWarning | None:
    computed = trial.actual.compute_precision or trial.actual.precision
    # Of a quantised file, a CPU's runtime may name only the precision of the layers left in floats.
    quantised_file = workload is not None and workload.precision == "int8"
    if (quantised_file and spec.device == "cpu") or not _lower(spec.precision, computed):
        return None
    return _warning("emulated_precision", asked=spec.precision, computed=computed)
