"""Try harness on this machine's accelerators, and write one small file to send back.

Run it from a checkout with the `test` extra installed. It downloads nothing, passes over the
runtimes that are missing, and ends within 8 minutes. The file holds no path and no user's or
host's name.
"""

import argparse
import getpass
import json
import os
import platform
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import psutil
from support import HARNESS, ROOT, convolutional_onnx, write_matrix
from test_conformance import FACTORY

import harness
from harness import registry
from harness.build.workers import needs_no_build
from harness.engine.probe import probe
from harness.engine.recorder import Scrubber
from harness.matrix.targets import Target, parse_shorthand
from harness.system.cache import Cache
from harness.system.hardware.machine import describe_machine
from harness.system.progress import Progress

SECONDS = 450  # of the 480: a step that is out of time gets a moment to write its results
LONGEST_TEXT = 400


def devices(names):
    """Probe the named targets, or each accelerator of the runtimes that are installed."""
    accelerators = [
        Target(runtime=name, device=device)
        for name, runtime in registry.runtimes().items()
        if runtime.package and find_spec(runtime.package)
        for device in runtime.devices
        if device not in runtime.cpu_devices
    ]
    targets = [Target(**parse_shorthand(name)) for name in names] or accelerators
    return probe([*filter(needs_no_build, targets)], Cache(), Progress())


def run(command, seconds):
    """Interrupt a command that runs out of time, so that it writes what it has."""
    with (
        tempfile.TemporaryFile() as log,
        psutil.Popen([*map(str, command)], cwd=ROOT, stdout=log, stderr=log) as process,
    ):
        try:
            code = process.wait(seconds)
        except psutil.TimeoutExpired:
            code, family = "out of time", [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
            for member in psutil.wait_procs(family, timeout=6)[1]:
                with suppress(psutil.Error):
                    member.kill()
        log.seek(0)
        last_lines = log.read().decode(errors="replace").strip().splitlines()[-3:]
    return {"exit": code} | ({"last_lines": last_lines} if code else {})


def conformance(folder, targets, seconds):
    names, report = [target.label for target in targets], folder / "junit.xml"
    files = "tests/test_conformance.py", "tests/test_conformance_gpu.py"
    flags = [f"--target={name}" for name in names] + ["-k", " or ".join(names)]
    flags += [f"--junitxml={report}", f"--basetemp={folder / 'tests'}", "-p", "no:cacheprovider"]
    outcome = run([sys.executable, "-m", "pytest", *files, *flags], seconds)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    others = {
        case.get("name"): f"{detail.tag}: {detail.get('message')}"
        for case in cases
        for detail in case
        if detail.tag in ("failure", "error", "skipped")
    }
    passed = sum(bool(case.get("name")) for case in cases) - len(others)
    return outcome | {"passed": passed, "others": others}


def matrix(folder, targets, seconds):
    entries = [entry(target, precision=["auto", "fp16", "int8"]) for target in targets]
    entries += [entry(target, served=True, concurrency=4, max_batch=4) for target in targets]
    return measure("run", folder, seconds, models=[network(folder)], targets=entries, duration=0.5)


def generation(folder, targets, seconds):
    if not (find_spec("torch") and find_spec("transformers")):
        return {"exit": 0, "skipped": "it needs PyTorch and transformers"}
    import torch
    from test_generation import llama

    model = llama(folder / "llama")
    with torch.no_grad():  # as large as a real model's activations, whose squares exceed fp16
        model.model.embed_tokens.weight *= 2000
    model.save_pretrained(folder / "llama")
    keys = {"huggingface": folder / "llama", "generate": {"prompt_tokens": 8, "new_tokens": 4}}
    entries = [entry(target, precision=["fp32", "fp16"]) for target in targets]
    return measure("run", folder, seconds, models=[keys | {"name": "llama"}], targets=entries)


def tune(folder, targets, seconds):
    flags = "--max-error", "0.05", "--time", f"{0.6 * seconds:.0f}s"
    keys = {"models": [network(folder)], "targets": [*map(entry, targets)]}
    outcome = measure("tune", folder, seconds, *flags, **keys)
    return outcome | {"deployed": (folder / "out/deploy/run.py").exists()}


def entry(target, **keys):
    return {"runtime": target.runtime, "device": target.device, **keys}


def network(folder):
    inputs = {"image": ["batch", 3, 6, 6], "bias": ["batch", 5]}
    if not find_spec("torch"):
        return {"onnx": convolutional_onnx(folder), "inputs": inputs}
    (folder / "net.py").write_text(FACTORY)
    return {"name": "net", "python": "net.py:Net", "inputs": inputs}


def measure(command, folder, seconds, *flags, **keys):
    file, out = write_matrix(folder, **keys), folder / "out"
    outcome = run([*HARNESS, command, file, "--out", out, *flags], seconds)
    with suppress(harness.BadInputError):  # it ended before it had a journal
        results = harness.load(out)
        outcome["cells"] = {cell.target: facts_of(cell) for cell in results.cells}
        for search in results.searches:
            outcome["tried"] = {c.target: c.reason or c.outcome for c in search.candidates}
    return outcome


def facts_of(cell):
    names = ["status", "reason", "mean_ms", "error", "device_memory_bytes", "actual"]
    facts = cell.model_dump(include=set(names), exclude_defaults=True)
    return facts | {"warnings": [warning.code for warning in cell.warnings]}


def anonymous(report, folder):
    """Cut paths, names and long texts from every value."""
    scrubber, names = Scrubber([folder, ROOT]), [platform.node()]
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.append(getpass.getuser())
    private = re.compile("|".join(rf"\b{re.escape(name)}\b" for name in names if name), re.I)

    def clean(value):
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(clean, value)]
        is_text = isinstance(value, str)
        return private.sub("...", scrubber.text(value))[:LONGEST_TEXT] if is_text else value

    return clean(report)


def check(folder, names):
    end = time.monotonic() + SECONDS
    probed = devices(names)
    report = {
        "harness": harness.__version__,
        "machine": describe_machine().model_dump(exclude={"id", "name", "hourly_cost"}),
        "devices": {
            p.target.label: p.failure.reason if p.failure else [p.info.device_name, p.info.version]
            for p in probed
        },
        "steps": {},
    }
    found = {p.asked: Target(**parse_shorthand(p.asked)) for p in probed if not p.failure}
    print("found:", ", ".join(found) or "no accelerator", flush=True)
    shares = {conformance: 7, matrix: 4, generation: 4, tune: 4} if found else {}
    while shares:  # what one step leaves of its time goes to the others
        step, start = next(iter(shares)), time.monotonic()
        seconds = max(1, end - start) * shares[step] / sum(shares.values())
        del shares[step]
        (folder / step.__name__).mkdir()
        outcome = step(folder / step.__name__, [*found.values()], seconds)
        report["steps"][step.__name__] = outcome | {"seconds": round(time.monotonic() - start)}
        print(f"{step.__name__}:", outcome.get("skipped") or in_words(outcome["exit"]), flush=True)
    return anonymous(report, folder)


def in_words(code):
    return code if isinstance(code, str) else "failed" if code else "passed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="as ort-cuda; every accelerator by default")
    parser.add_argument("--out", type=Path, default=Path("accelerators.json"))
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that its commands hear it too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ |= {
            "HF_HUB_OFFLINE": "1",
            "UV_OFFLINE": "1",
            "HARNESS_CACHE": f"{scratch}/cache",
        }
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        written = check(Path(scratch), given.targets)
    given.out.write_text(json.dumps(written, indent=1), encoding="utf-8")
    print(f"wrote {given.out}; please read it, and send it with your report")
    steps = written["steps"].values()
    sys.exit(int(not steps or any(step["exit"] for step in steps)))
