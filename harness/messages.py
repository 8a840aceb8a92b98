"""Word the warnings, notes and reasons that stored results carry.

`results/` finds the facts, and this module puts them into sentences.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from harness.results.cells import Cell
    from harness.results.records import CellKey


class WarningText(NamedTuple):
    code: str
    message: str  # {{}} stands for the measured figure
    remedy: str


_QUIETER = "close other programs, or raise {length} and `trials`"
WARNINGS = {
    "not_settled": WarningText(
        "not_settled",
        "the later measured runs take {{}}% {direction} than the earlier ones",
        "raise `runs`, so that the warm-up is longer; if they slow down, check cooling",
    ),
    "runs_scatter": WarningText(
        "noisy", "the measured runs scatter by {{}}% of their mean", _QUIETER
    ),
    "trials_scatter": WarningText(
        "noisy", "its slowest trial took {{}} times its fastest", _QUIETER
    ),
    "no_rate_fits": WarningText(
        "overloaded",
        "no rate keeps {within}; serving a request takes {{}} ms",
        "raise {keys}",
    ),
    "overloaded": WarningText(
        "overloaded",
        "it serves about {{}} requests a second at most, and its queue grew without end",
        "lower `rate`, or find the highest with `rate: max`",
    ),
    "failed_requests": WarningText(
        "failed_requests",
        "{failed:,} of {count:,} requests failed, so it has no rank; the first: {first}",
        "lower the load, or see the server's log",
    ),
    "fewer_tokens": WarningText(
        "less_work",
        "the server made {share:.0%} of the tokens that were asked for, so it has no rank",
        "it may ignore `ignore_eos`; compare its time for each token, or leave out `new_tokens`",
    ),
    "cached_prompt": WarningText(
        "less_work",
        "the server took {share:.0%} of each repeated prompt from a cache, so it has no rank",
        "turn its prefix cache off",
    ),
    "other_prompt": WarningText(
        "other_prompt",
        "the server counts {ratio:.2f} times the tokens that the prompts have",
        "check that it runs this model, and adds no template of its own",
    ),
    "client_late": WarningText(
        "client_behind",
        "our client fell behind, and sent one request in a hundred over {{}} ms late",
        "lower the rate, or give the machine more cores",
    ),
    "client_busy": WarningText(
        "client_behind",
        "our client was computing {{}}% of the time, so it may limit the figure",
        "the server may do better under several clients on another machine",
    ),
    "busy_machine": WarningText(
        "busy_machine",
        "other programs kept {{}} CPUs busy meanwhile",
        "stop them and measure again",
    ),
    "throttled": WarningText(
        "throttled",
        "the CPU quota stopped it for {{}}% of its time, which its figure includes",
        "use fewer `threads` or clients, or raise the quota",
    ),
    "power_saving": WarningText(
        "power_saving",
        "the machine was saving power ({state})",
        "plug it in and choose the power mode that it will have in production",
    ),
    "memory_growth": WarningText(
        "memory_growth",
        "memory climbs with the runs, by {{}} MB in a trial",
        "raise `runs` to see whether it levels off; if not, the model or runtime leaks",
    ),
    "cpu_fallback": WarningText(
        "cpu_fallback",
        "operators left on the CPU: {operators}",
        "`harness profile` shows what they cost; shape arithmetic there is harmless",
    ),
    "slow_build": WarningText(
        "slow_build",
        "this build of the runtime does not use the CPU's {unused}, which may halve its speed",
        "leave out the target's `python` and `packages`, so that it is compiled for this CPU",
    ),
    "unchecked_output": WarningText(
        "unchecked_output",
        "{part} was not checked: {why}",
        "give real inputs with `file` or `images`, or a valid `range` or `value`",
    ),
    "unread_output": WarningText(
        "unread_output",
        "{mismatch}, but the task's answer does not depend on it",
        "use this target only for its answers, and not for its raw outputs",
    ),
    "emulated_precision": WarningText(
        "emulated_precision",
        "this device computes {asked} in {computed}",
        "expect no gain here; measure on a device that has {asked}",
    ),
}
# By status and by the code of a warning.
TITLES = {
    "mismatch": "The output is wrong", "unavailable": "Not available on this machine",
    "unsupported": "Cannot take this model", "skipped": "Not measured", "failed": "Failed",
    "crashed": "Crashed", "timeout": "Took too long", "out_of_memory": "Ran out of memory",
    "not_settled": "Not warmed up", "noisy": "Noisy", "busy_machine": "The machine was busy",
    "power_saving": "Power saving was on", "memory_growth": "Memory grows",
    "cpu_fallback": "Partly on the CPU", "unchecked_output": "Output not checked",
    "emulated_precision": "Emulated precision", "guessed_axis": "The batch axis is a guess",
    "overloaded": "Overloaded", "unread_output": "An unused output is wrong",
    "short_text": "The text ends early", "slow_build": "Not built for this CPU",
    "failed_requests": "Requests failed", "less_work": "The server did less work",
    "other_prompt": "The prompts differ", "client_behind": "The client fell behind",
    "throttled": "Throttled by the CPU quota",
}  # fmt: skip

# Notes on a cell.
TOO_FEW_REQUESTS = "{count:,} requests were served, and {needs}; raise `duration` or `trials`"
UNDELEGATED = "operators outside the delegate: {}"
REMOTE = "it is remote: its time includes the network, and its hardware and memory are unknown"
DEVICE_MEMORY_UNKNOWN = "its memory on the device is unknown, so it meets no limit on memory"
COMPILED_FOR = "it is compiled for {}"
LOWER_BY_DEFAULT = "by default the runtime would compute in {}; `precision: auto` measures that"
RANDOM_WEIGHTS = "the weights are random, so the error predicts nothing about accuracy"
ROWS_CHECKED = "the outputs of {:,} of {:,} rows were checked"
OTHER_MODEL = "kept apart from {}: the model, inputs or settings differ"
OTHER_STACK = "kept apart from {}: the version or settings differ"
OTHER_OUTCOME = "in another run it was {}: {}"

# Why a cell is not a candidate.
NOT_MEASURED = "its {} was not measured"
LIGHTER_LOAD = "measured at a lower rate, or with none"
NOT_SERVED = "measured without its server, so its figure is not a caller's"
NO_RATE_SEARCH = "measured without `rate: max`"
NO_QUEUE = "measured without a `rate`, so its p99 has no queue in it"
RATE_IS_GIVEN = "its throughput is the rate that it was given"
RATE_NOT_ASKED = "measured at a rate; give --rate or --max-p99"
UNDER_LOAD = "measured under load, which counts for {}"

BEST_FOR = "{} is best for {}."
_WIDEST_BOUND = 1  # a larger bound on a lead tells nothing


@dataclass(frozen=True)
class Ranking:
    """Holds the facts that a recommendation's reason is written from."""

    leader: "Cell"
    rivals: "list[Cell]"  # the other cells that keep the quality, the fastest first
    ratios: "dict[CellKey, float]"  # of each cell's time to the leader's
    within: float | None  # how much slower than the fastest the leader may be
    close_enough: float
    is_proven_fastest: bool
    machine_was_busy: bool
    any_ruled_out: bool
    any_over_budget: bool
    best_exact: "Cell | None"  # set where the leader has a lower precision
    faster_unproven: "Cell | None"


def recommendation(ranking: Ranking) -> str:
    """Say in up to three sentences what leads, what it costs in quality, and what is faster."""
    sentences = [_lead(ranking), _quality(ranking)]
    if faster := ranking.faster_unproven:
        gain = times(1 / ranking.ratios[faster.key])
        sentences.append(f"{faster.target} is {gain} faster, but {_main_clause(faster.ruled_out)}")
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _quality(ranking: Ranking) -> str | None:
    leader = ranking.leader
    precision, quality = leader.lower_precision, leader.quality
    if quality and not quality.labels_fit:
        return "The labels prove nothing, so agreement with the reference decides"
    if not precision:
        return None
    if quality:
        return f"In {precision} {_main_clause(quality.reason)}"
    if caveats := leader.spec.workload.caveats(leader):
        return f"In {precision} {caveats[0]}, and has not been judged on data"
    exact = ranking.best_exact
    other = exact and f", and the best exact target is {exact.target}, {_gap(ranking, exact)}"
    return f"Its {precision} has not been judged on data{other or ''}"


def _main_clause(reason: str | None) -> str:
    """Shorten a verdict's reason. The cell's own footnote has the rest."""
    return str(reason).partition(";")[0]


def _lead(ranking: Ranking) -> str:
    name = _name(ranking, ranking.leader)
    if ranking.machine_was_busy:
        return f"{name} leads, but the machine was busy, so that is unproven"
    if ranking.rivals:
        preface = "Of those that keep the quality, " if ranking.any_ruled_out else ""
        return f"{preface}{name} {_against_rivals(ranking)}"
    if ranking.any_over_budget:
        return f"{name} is the only target that is shown to meet the budgets"
    if ranking.any_ruled_out:
        return f"{name} is the only target that is shown to keep the quality"
    unproven = ", and one trial leaves that figure unproven" if ranking.within is None else ""
    where = f" at {load}" if (load := ranking.leader.spec.load.qualifier) else ""
    return f"{name} is the only target with a valid figure{where}{unproven}"


def _against_rivals(ranking: Ranking) -> str:
    within, second = ranking.within, ranking.rivals[0]
    if within is None:
        return "leads, but with one trial that is unproven"
    if ranking.is_proven_fastest:
        return f"is fastest, and the next, {_name(ranking, second)}, is {_gap(ranking, second)}"
    if within == 0:
        return "leads, and no other target is likely to be faster"
    bound = f"{max(1, math.ceil(100 * within))}%"
    if within <= ranking.close_enough:
        return f"leads, and is at most {bound} slower than the fastest"
    if within < _WIDEST_BOUND:
        return f"leads, but without more trials it could be up to {bound} slower than another"
    return "leads, but without more trials that is unproven"


def _name(ranking: Ranking, cell: "Cell") -> str:
    """Name a cell, with its batch size if several compete."""
    sizes = {key.batch_size for key in ranking.ratios}
    return f"{cell.target} at batch {cell.batch_size}" if len(sizes) > 1 else cell.target


def _gap(ranking: Ranking, cell: "Cell") -> str:
    return slower(ranking.ratios[cell.key])


def left_out(rounds: int, total: int, batch_size: int | None) -> str:
    return (
        f"other programs disturbed {rounds} of {total} rounds{_at(batch_size)}, "
        "so the verdict uses only the quiet rounds"
    )


def stalls(share: float, batch_size: int | None) -> str:
    return (
        f"it stalls trial after trial{_at(batch_size)}, which adds {share:.0%} to its typical "
        "time and is included in its figure"
    )


def _at(batch_size: int | None) -> str:
    return f" at batch {batch_size}" if batch_size else ""


def times(ratio: float) -> str:
    """Format a ratio with as many digits as matter: 1.03x, 2.6x, 168x."""
    return f"{ratio:.{2 if ratio < 1.5 else 1 if ratio < 10 else 0}f}x"


def slower(ratio: float) -> str:
    return f"{times(ratio)} slower"


def counted(operators: dict[str, int]) -> str:
    """Give the total, and the five commonest types."""
    commonest = sorted(operators.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{count} {kind}" for kind, count in commonest[:5])
    return f"{sum(operators.values())} ({listed}{', ...' if commonest[5:] else ''})"
