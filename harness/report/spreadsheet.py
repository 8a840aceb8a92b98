"""`grid.csv`: a row a cell, with figures unrounded and what is unknown left empty."""

import csv
import io

from harness.datamodel import Interval
from harness.report import wording
from harness.results.cells import Cell, Results

_FORMULA_STARTS = ("=", "+", "-", "@")


def grid_csv(results: Results) -> str:
    names = {machine.id: machine.name for machine in results.machines}
    rows = [{"machine": names[cell.machine], **_row(cell)} for cell in results.cells]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(map(inert, row.values()) for row in rows)
    return text.getvalue()


def inert(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if not isinstance(value, str):
        return value
    text = wording.plain(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _row(cell: Cell) -> dict[str, object]:
    def fields(names: str) -> dict[str, object]:
        return {name: getattr(cell, name) for name in names.split()}

    def ends(name: str, interval: Interval | None) -> dict[str, object]:
        low, high = interval or (None, None)
        return {name.format("low"): low, name.format("high"): high}

    phases, memory = cell.phases_ms, cell.net_rss_bytes
    return {
        **fields("model batch_size target status mean_ms"),
        **ends("{}_ms", cell.interval_ms),
        **fields("rank standing ratio"),
        **ends("ratio_{}", cell.ratio_interval),
        **fields("median_ms min_ms stdev_ms"),
        **{f"{name}_ms": cell.percentiles_ms.get(name) for name in ("p90", "p95", "p99")},
        **fields("items_per_s gflop_per_s gb_per_s error cosine top1_agreement"),
        "runtime": cell.spec.runtime,
        "concurrency": cell.spec.concurrency,
        **{
            name: getattr(cell.actual, name)
            for name in ("version", "device", "device_name", "host", "precision", "threads")
        },
        "trials": len(cell.trials),
        **{f"{name}_ms": phases.get(name) for name in ("import", "load", "prepare", "first_run")},
        **fields("cold_start_ms execute_ms io_ms"),
        **{f"net_{n}_bytes": memory.get(n) for n in ("load", "prepare", "execute", "peak")},
        **fields("peak_rss_bytes device_memory_bytes"),
        "shapes_ms": " | ".join(f"{wording.dims(s.dims)}: {s.mean_ms:.6g}" for s in cell.shapes),
        "warnings": " ".join(warning.code for warning in cell.warnings),
        **fields("phase reason checked_rows worst_batch_error"),
        **{
            f"quality_{n}": getattr(cell.quality, n, None)
            for n in ("metric", "score", "drop", "changed")
        },
        **ends("quality_drop_{}", cell.quality.drop_interval if cell.quality else None),
        "rate": cell.spec.rate,
        **fields("achieved_rate capacity_per_s cpu_ms cost_per_million"),
        **{
            name: getattr(cell.generation, name, None)
            for name in ("ttft_ms", "tpot_ms", "tokens_per_s", "agreement", "real_time_factor")
        },
        "quality_verdict": cell.quality and cell.quality.verdict,
        **fields("ruled_out recommended"),
    }
