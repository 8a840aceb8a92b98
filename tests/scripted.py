"""A worker that speaks the real protocol and does as its script says, with no runtime.

`scripted(folder, name, ...)` gives a matrix target that runs it, and `echo_model(folder)` the
model whose outputs it gets right. The script's keys:

    ms        each run's time; or a list with an entry a trial, each a time or a list of them
    fault     crash, hang, error, oom, flood, orphan, noise, exit, killed, or touch (of `file`)
    at        where the fault strikes: probe, load, prepare, first_run, execute or after
    trials    the trials in which it strikes, counted from 0 (default: all)
    wrong     give a wrong output
    actual    fields of the read-back to replace
    devices   what a probe finds, by kind; "crash" kills the probe
    version   the runtime's version
    sleep     seconds that each turn really takes
    growth    bytes that its memory gains with each turn

Every step is appended to `steps.jsonl` in the folder.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from array import array
from pathlib import Path


def scripted(folder, name, target=None, **script):
    file = folder / f"{name}.script.json"
    file.write_text(json.dumps({"name": name, **script}), encoding="utf-8")
    command = [sys.executable, "-I", "-S", __file__, str(file)]
    if sys.platform == "win32":
        launcher = folder / f"{name}.cmd"
        launcher.write_text(f"@{subprocess.list2cmdline(command)} %*\n")
    else:
        launcher = folder / f"{name}.sh"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', encoding="utf-8")
        launcher.chmod(0o755)
    return {"name": name, "runtime": "ort", "python": str(launcher), **(target or {})}


def echo_model(folder):
    from support import onnx_model

    text = "echo (float[batch,8] x) => (float[batch,8] y) { y = Identity(x) }"
    return str(onnx_model(folder / "echo.onnx", text))


def steps(folder, step=None):
    file = folder / "steps.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [entry for entry in map(json.loads, lines) if step in (None, entry["step"])]


class Worker:
    def __init__(self, script_file, folder):
        self.home, self.folder = script_file.parent, folder
        self.script = json.loads(script_file.read_text(encoding="utf-8"))
        self.job = json.loads((folder / "job.json").read_text(encoding="utf-8"))
        self.version = self.script.get("version", "1.0")
        self.trial = sum(entry["name"] == self.script["name"] for entry in steps(self.home, "load"))

    def send(self, event, **fields):
        print("\n" + json.dumps({"event": event, **fields}), flush=True)

    def note(self, step, **fields):
        entry = {"name": self.script["name"], "step": step, "pid": os.getpid(), **fields}
        with (self.home / "steps.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def enter(self, phase):
        self.send("phase", name=phase)
        self.note(phase)
        self.misbehave(phase)

    def misbehave(self, phase):
        script = self.script
        if script.get("at", "execute") != phase or self.trial not in script.get(
            "trials", [self.trial]
        ):
            return
        match script.get("fault"):
            case "crash":
                print("last words", file=sys.stderr, flush=True)
                os.abort()
            case "exit":
                sys.exit(0)
            case "touch":
                os.utime(script["file"])
            case "hang":
                time.sleep(3600)
            case "error" | "oom" as fault:
                status = "failed" if fault == "error" else "out_of_memory"
                self.send("error", status=status, reason=script.get("reason", "it broke"))
                sys.exit(1)
            case "killed":
                os.kill(os.getpid(), 9)
            case "noise":
                os.write(1, b'EP Error\n{"event" but no JSON\n{"a": 1}\n\xff\xfe no newline')
            case "flood":
                for _ in range(20):  # past the longest line that may be an event
                    os.write(1, b"o" * 2**20)
                    os.write(2, b"e" * 2**20)
            case "orphan":
                for escapes in (False, True):
                    sleeper = [sys.executable, "-c", "import time; time.sleep(3600)"]
                    child = subprocess.Popen(sleeper, start_new_session=escapes)
                    self.note("orphan", child=child.pid)

    def probe(self):
        for kind in self.job["devices"]:
            self.enter("probe")
            usual = [{"index": None if kind == "cpu" else 0, "name": None}]
            found = self.script.get("devices", {}).get(kind, usual)
            if found == "crash":
                os.abort()
            self.send("device", version=self.version, found=found)

    def measure(self):
        job, rss = self.job, 100_000_000
        for phase in ("import", "load", "prepare", "first_run"):
            self.enter(phase)
        times = self.script.get("ms", 1)
        times = times[self.trial % len(times)] if isinstance(times, list) else times
        times = times if isinstance(times, list) else [times]
        count = job["runs"] * len(job["groups"])
        samples = array("q", (round(times[n % len(times)] * 1e6) for n in range(count)))
        self.send("ready", cycle_ns=samples[0])
        self.send("phase", name="execute")
        while (command := sys.stdin.readline().split()) != ["finish"]:
            if not command:
                return
            self.note("turn", command=command, running=self.others_running(), env=self.threads())
            self.misbehave("execute")
            time.sleep(self.script.get("sleep", 0))
            rss += self.script.get("growth", 0)
            self.send("turn", cycle_ns=samples[-1], rss=rss)
        (self.folder / "samples.bin").write_bytes(samples)
        provider, clients = job["settings"]["providers"][0], job["scenario"].get("concurrency")
        kind = provider["name"].removesuffix("ExecutionProvider").lower().replace("dml", "directml")
        actual = {
            "device": kind
            if kind == "cpu"
            else f"{kind}:{provider['options'].get('device_id', 0)}",
            "precision": job["model"]["precision"],
            "threads": job["settings"]["intra_op_num_threads"] or None,
        }
        self.send(
            "result",
            phases_ns={
                "import": 10**6,
                "load": 2 * 10**6,
                "prepare": 3 * 10**6,
                "first_run": samples[0],
            },
            rss_bytes={
                "baseline": 10**7,
                "load": 10**8,
                "prepare": 10**8,
                "execute": rss,
                "peak": rss,
            },
            requests_per_s=clients and clients * 1e9 / samples[-1],
            outputs=[[self.echo(number, group[0])] for number, group in enumerate(job["groups"])],
            actual=actual
            | {"host": "python", "version": self.version}
            | self.script.get("actual", {}),
        )
        self.misbehave("after")
        while sys.stdin.readline().strip() == "sketch":
            self.send("error", status="unsupported", reason="it has no outputs of its own")

    def profile(self):
        """Each run that counts spends 1 ms in one operator, and 1 ms around it."""
        self.send("ready")
        runs = 0
        while (command := sys.stdin.readline().split()) != ["finish"]:
            if not command:
                return
            self.note("profile", command=command)
            runs += int(command[2])
            self.send("turn")
        node = {"name": "/usr/Relu", "type": "Relu", "calls": runs, "total_ns": runs * 10**6}
        recording = {"runs": runs, "run_ns": runs * 2 * 10**6, "nodes": [node], "notes": []}
        recording |= {"outside_ns": {"release_outputs": 0}, "spans": []}
        (self.folder / "recording.json").write_text(json.dumps(recording))
        self.send("result")

    def echo(self, number, tensor):
        values = array("f", Path(tensor["file"]).read_bytes())
        values[0] += bool(self.script.get("wrong"))
        (self.folder / f"output-{number}.bin").write_bytes(values)
        return tensor | {"name": "y", "file": f"output-{number}.bin"}

    def threads(self):
        return {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")}

    def others_running(self):
        """Other scripted workers that are alive, and neither stopped nor about to be (Linux)."""
        running = []
        for other in steps(self.home, "load"):
            try:
                status = Path(f"/proc/{other['pid']}/status").read_text()
            except OSError:
                continue
            fields = dict(line.split(":\t", 1) for line in status.splitlines() if ":\t" in line)
            stopping = fields["State"][0] in "TZR" or int(fields["ShdPnd"], 16)
            if other["pid"] != os.getpid() and not stopping:
                running.append(other["name"])
        return running


if __name__ == "__main__":
    worker = Worker(Path(sys.argv[1]), Path(sys.argv[-1]))
    worker.send("started", pid=os.getpid())
    getattr(worker, worker.job["task"])()
