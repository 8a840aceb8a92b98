"""How far the ratio of two identical cells deviates in a round, by means and by paired runs."""

import tempfile
from pathlib import Path

import numpy as np

import harness


def main(folder: Path) -> None:
    twins = [{"name": name, "runtime": "ort"} for name in "ab"]
    # Nothing is close enough, so the column goes on until its budget is spent.
    results = harness.measure_model(
        "efficientnet_b4", folder, targets=twins, close_enough=0, budget=90
    )
    pairs = list(zip(*(cell.trials for cell in results.cells), strict=False))
    measured = [a.mean_ms / b.mean_ms for a, b in pairs]
    extended = [(a.extended_ms or a.mean_ms) / (b.extended_ms or b.mean_ms) for a, b in pairs]
    levels = zip(*(cell.fits["latency"].levels for cell in results.cells), strict=False)
    paired = [a / b for a, b in levels if a and b]
    extra = np.mean([len(a.extra_ns) for a, _ in pairs])
    print(f"{len(pairs)} rounds, with {extra:.0f} extra runs in each")
    kinds = {"measured runs alone": measured, "with the extra runs": extended, "paired": paired}
    for name, ratios in kinds.items():
        print(f"{name}: {np.sqrt(np.mean(np.log(ratios) ** 2)):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
