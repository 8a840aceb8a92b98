"""How often real efficientnet_b4 columns give a false winner, and find a true difference.

The shipped three cells and a twin of one are interleaved for many rounds. Columns of 3 or 10 trials
are then drawn from those rounds, with one cell's samples scaled to make a known difference.
"""

import argparse
import math
import random
import statistics
import tempfile
from pathlib import Path

from common import CPU_TARGETS

import harness
from harness.results import journal
from harness.results.records import CellRecord, Record, Trial
from harness.results.summary import summarise

DRAWS = 200


def log_ratios(records: list[Record], a: str, b: str) -> list[float]:
    results = summarise(records)
    pairs = zip(*(results.cell(target=name).fits["latency"].levels for name in (a, b)), strict=True)
    return [math.log(x / y) for x, y in pairs if x and y]


def share_different(
    records: list[Record], targets: list[str], trials: int, rival: str, scale: float
) -> float:
    """The share of drawn columns that rank `rival`, scaled, apart from ort-cpu."""
    rounds = sorted({record.round for record in records if isinstance(record, Trial)})
    ours = [
        record.replace(samples_ns=[round(n * scale) for n in record.samples_ns])
        if isinstance(record, Trial) and record.target == rival
        else record
        for record in records
        if not isinstance(record, CellRecord) or record.target in targets
    ]
    draw, different = random.Random(0), 0
    for _ in range(DRAWS):
        chosen = draw.sample(rounds, trials)
        column = summarise([r for r in ours if not isinstance(r, Trial) or r.round in chosen])
        different += column.cell(target=rival).rank != column.cell(target="ort-cpu").rank
    return different / DRAWS


def report(records: list[Record]) -> None:
    twins = statistics.stdev(log_ratios(records, "twin", "ort-cpu"))
    print(f"identical cells: the sd of their ratio is {twins:.1%} (goal: 3%)")
    for trials in (3, 10):
        false = share_different(records, ["ort-cpu", "twin"], trials, "twin", 1)
        print(f"  called different with {trials} trials: {false:.1%} (goal: 5%)")
    between = log_ratios(records, "openvino-cpu", "ort-cpu")
    for rival in ("openvino-cpu", "torch-cpu"):
        spread = statistics.stdev(log_ratios(records, rival, "ort-cpu"))
        print(f"{rival} over ort-cpu: sd {spread:.1%}")
    for gap, trials in ((1.10, 3), (1.05, 10)):
        scale = gap / math.exp(statistics.fmean(between))
        found = share_different(records, CPU_TARGETS, trials, "openvino-cpu", scale)
        print(f"  a true {gap - 1:.0%} found with {trials} trials: {found:.0%} (goal: 90%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--out", type=Path, help="keep the rounds here, or read them if they are")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        if not (out / journal.NAME).exists():
            targets = [*CPU_TARGETS, {"runtime": "ort", "name": "twin"}]
            harness.measure_model("efficientnet_b4", out, targets=targets, trials=options.rounds)
        report(journal.read(out))
