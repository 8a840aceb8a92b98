"""Write `grid.csv`: one row for each cell, with figures unrounded and unknowns left empty."""

import csv
import io

from harness import registry
from harness.report import wording
from harness.results.cells import Cell, Results
from harness.results.metrics import METRICS

_FORMULA_STARTS = ("=", "+", "-", "@")
# Released columns keep their places. Any other metric or fact is added after them.
_FIRST_COLUMNS = """
    machine model batch_size target status mean_ms low_ms high_ms rank standing ratio ratio_low
    ratio_high median_ms min_ms stdev_ms p90_ms p95_ms p99_ms items_per_s gflop_per_s gb_per_s error
    cosine top1_agreement runtime concurrency version device device_name host precision threads
    trials import_ms load_ms prepare_ms first_run_ms cold_start_ms execute_ms io_ms net_load_bytes
    net_prepare_bytes net_execute_bytes net_peak_bytes peak_rss_bytes device_memory_bytes shapes_ms
    warnings phase reason checked_rows worst_batch_error quality_metric quality_score quality_drop
    quality_changed quality_drop_low quality_drop_high rate achieved_rate capacity_per_s cpu_ms
    cost_per_million ttft_ms tpot_ms tokens_per_s agreement real_time_factor quality_verdict
    ruled_out recommended
""".split()  # noqa: SIM905
_OWN_FIELDS = {
    "model", "batch_size", "target", "status", "rank", "standing", "ratio", "phase", "reason",
    "checked_rows", "ruled_out", "recommended",
}  # fmt: skip
_ACTUAL_FIELDS = {"version", "device", "device_name", "host", "precision", "threads"}


def grid_csv(results: Results) -> str:
    rows = [_row(cell, results.machine_of(cell).name) for cell in results.cells]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(map(inert, row.values()) for row in rows)
    return text.getvalue()


def inert(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if not isinstance(value, str):
        return value
    text = wording.plain(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _row(cell: Cell, machine: str) -> dict[str, object]:
    row: dict[str, object] = dict.fromkeys(_FIRST_COLUMNS)
    row |= {metric.column: metric.value(cell) for metric in METRICS.values()}
    row |= cell.model_dump(include=_OWN_FIELDS) | cell.actual.model_dump(include=_ACTUAL_FIELDS)
    row |= {key: value for key, value in registry.request_keys(cell.spec).items() if key in row}
    intervals = {
        "{}_ms": cell.interval_ms,
        "ratio_{}": cell.ratio_interval,
        "quality_drop_{}": cell.quality.drop_interval if cell.quality else None,
    }
    for name, interval in intervals.items():
        row[name.format("low")], row[name.format("high")] = interval or (None, None)
    return row | {
        "machine": machine,
        "runtime": cell.spec.runtime,
        "trials": len(cell.trials),
        "shapes_ms": " | ".join(f"{wording.dims(s.dims)}: {s.mean_ms:.6g}" for s in cell.shapes),
        "warnings": " ".join(warning.code for warning in cell.warnings),
        "quality_metric": cell.quality and cell.quality.metric,
        "quality_task": cell.quality and cell.quality.task,
        "quality_verdict": cell.quality and cell.quality.verdict,
    }
