"""Compute per-run operator statistics from a worker's recording."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from harness.results.profiles.costs import cost_of, family_of
from harness.results.profiles.records import OUTSIDE, Op, Total
from harness.results.recording import Node, Recording

_COSTS = ("flops", "bytes_read", "bytes_written", "param_bytes")


def operator_figures(recording: Recording) -> dict[str, Any]:
    """Compute the fields of a ProfiledCell that come from a recording."""
    runs, notes = recording.runs, list(recording.notes)
    run_ms = recording.run_ns / runs / 1e6
    ops = [_op(node, runs, run_ms) for node in recording.nodes]
    total = _total("all operators", ops, run_ms)
    outside = {name: ns / runs / 1e6 for name, ns in recording.outside_ns.items()}
    rest = run_ms - total.mean_ms - sum(outside.values())
    if rest >= 0:
        outside["between_operators"] = rest
    else:
        notes.append("the operators' times overlap or are rounded up, so they exceed the run's")
    return {
        "runs": runs,
        "run_ms": run_ms,
        "outside_ms": {name: outside.get(name) for name in OUTSIDE},
        "total": total,
        "families": _totals(ops, lambda op: op.family, run_ms),
        "types": _totals(ops, lambda op: op.type, run_ms),
        "ops": ops,
        "notes": notes,
    }


def _op(node: Node, runs: int, run_ms: float) -> Op:
    count, mean_ms = node.calls / runs, node.total_ns / runs / 1e6
    costs = {
        name: cost if cost is None or name == "param_bytes" else round(cost * count)
        for name, cost in asdict(cost_of(node)).items()
    }
    op = Op(
        name=node.name,
        type=node.type,
        family=family_of(node),
        fused=node.fused,
        device=node.device,
        kernel=node.kernel,
        input_shapes=[operand.shape for operand in node.inputs if operand],
        output_shapes=[operand.shape for operand in node.outputs],
        count=count,
        mean_ms=mean_ms,
        share=mean_ms / run_ms,
        **costs,
    )
    op.gflop_per_s, op.gb_per_s = _rate(op.flops, mean_ms), _rate(_bytes_moved(op), mean_ms)
    return op


def _bytes_moved(op: Op) -> int | None:
    if op.bytes_read is None or op.bytes_written is None:
        return None
    return op.bytes_read + op.bytes_written


def _rate(amount: int | None, ms: float) -> float | None:
    return amount / ms / 1e6 if amount and ms else None


def _sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _totals(ops: list[Op], key: Callable[[Op], str], run_ms: float) -> list[Total]:
    groups: dict[str, list[Op]] = {}
    for op in ops:
        groups.setdefault(key(op), []).append(op)
    totals = (_total(name, members, run_ms) for name, members in groups.items())
    return sorted(totals, key=lambda total: -total.mean_ms)


def _total(name: str, ops: list[Op], run_ms: float) -> Total:
    """Sum operators. A rate counts only the time of operators whose cost is known."""
    mean_ms = sum(op.mean_ms for op in ops)
    counted_ms = sum(op.mean_ms for op in ops if op.flops is not None)
    sized_ms = sum(op.mean_ms for op in ops if _bytes_moved(op) is not None)
    costs: dict[str, Any] = {cost: _sum(getattr(op, cost) for op in ops) for cost in _COSTS}
    return Total(
        name=name,
        device=", ".join(sorted({op.device for op in ops if op.device})) or None,
        count=sum(op.count for op in ops),
        fused_count=sum(bool(op.fused) for op in ops),
        mean_ms=mean_ms,
        share=mean_ms / run_ms,
        gflop_per_s=_rate(costs["flops"], counted_ms),
        gb_per_s=_rate(_sum(map(_bytes_moved, ops)), sized_ms),
        flops_coverage=counted_ms / mean_ms if mean_ms else None,
        bytes_coverage=sized_ms / mean_ms if mean_ms else None,
        **costs,
    )
