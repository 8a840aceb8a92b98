"""What serving adds to a request, what batching gains, and whether another client agrees.

Usage: serving.py TABLE, a CSV of texts. The other client is ApacheBench (`ab`, in Debian's
apache2-utils). It sends one body, so for that comparison the table holds one text.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import lone_trial, prepared, ratio

import harness
from harness.commands.deploy import deploy_winners
from harness.system.progress import Progress

_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TEXT = "The battery lasts for days, and the screen is easy to read in the sun."
_SERVED, _CLIENTS = {"runtime": "ort", "served": True}, 16


def added_and_gained(table: Path, out: Path, rounds: int) -> None:
    """Each round has one trial of every cell, so the cells alternate."""
    targets: list[dict[str, Any]] = [
        {"name": "alone", "runtime": "ort"},
        {"name": "served", **_SERVED},
    ]
    for precision in ("fp32", "int8"):
        keys = _SERVED | {"precision": precision, "concurrency": _CLIENTS}
        keys["options"] = {"quantization": "static"} if precision == "int8" else {}
        targets += [keys | {"name": f"{precision}-{size}", "max_batch": size} for size in (1, 16)]
    model = {"huggingface": _SENTIMENT, "data": {"file": table, "samples": 200}}
    results = harness.measure_model(model, out, targets=targets, trials=rounds, duration=3)
    alone, served = results.cell(target="alone"), results.cell(target="served")
    times = [[trial.mean_ms for trial in cell.trials] for cell in (served, alone)]
    parts = ", ".join(f"{name} {ms:.2f}" for name, ms in served.served_ms.items())
    print(f"alone {alone.mean_ms:.1f} ms, served {served.mean_ms:.1f} ({parts}): {ratio(*times)}")
    print(f"the client's CPU time: {served.client_cpu_ms:.2f} ms a request")
    for precision in ("fp32", "int8"):
        cells = [results.cell(target=f"{precision}-{size}") for size in (16, 1)]
        rates = [[trial.requests_per_s or 0 for trial in cell.trials] for cell in cells]
        figures = " against ".join(f"{cell.items_per_s:.1f}" for cell in cells)
        print(f"{precision}, batched over unbatched: {figures} a second, {ratio(*rates)}")


def against_apachebench(folder: Path, clients: int, rounds: int) -> None:
    (folder / "one.csv").write_text(f'text\n"{_TEXT}"\n', encoding="utf-8")
    (folder / "body.json").write_text(json.dumps({"input": _TEXT}), encoding="utf-8")
    model = {"huggingface": _SENTIMENT, "data": folder / "one.csv"}
    target, out = _SERVED | {"concurrency": clients}, folder / f"with-{clients}"
    results = harness.measure_model(model, out, targets=[target], trials=1, duration=1)
    deploy_winners([out], results, results.cells, out / "deploy", False, Progress())
    command = [sys.executable, str(out / "deploy/serve.py"), "--port", "0"]
    column, ours, theirs = prepared(model, [target], duration=3), [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            url = server.stdout.readline().split()[-1]
            flags = ["-l", "-c", str(clients), "-t", "3", "-p", str(folder / "body.json")]
            for _ in range(rounds):
                samples = lone_trial(column).samples_ns
                ours.append(sum(samples) / len(samples) / 1e6)
                report = subprocess.check_output(["ab", "-q", *flags, f"{url}/predict"], text=True)
                assert "Non-2xx" not in report
                theirs.append(float(re.findall(r"Time per request: +([\d.]+)", report)[0]))
        finally:
            server.terminate()
    means = f"{sum(ours) / rounds:.1f} ms against {sum(theirs) / rounds:.1f}"
    print(f"{clients} at once, ours over ApacheBench's: {means}, {ratio(ours, theirs)} (goal: 10%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        added_and_gained(given.table.absolute(), Path(scratch, "gains"), given.rounds)
        for at_once in (1, 8):
            against_apachebench(Path(scratch), at_once, given.rounds)
