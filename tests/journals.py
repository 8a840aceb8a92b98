"""Synthetic journals, for testing whatever is computed from records.

run = Synthetic(trials=3)
run.cell("ort-cpu", [10.0, 10.1, 9.9])           # a figure a trial, in milliseconds
run.cell("torch-cpu", 20)                        # or one figure, with a little noise
run.stop("ort-cuda", "unavailable", "no GPU")
run.results(), run.write(folder), run.records
"""

import random
import uuid

from harness.matrix.settings import Settings
from harness.results import records as r
from harness.results.journal import Journal
from harness.results.summary import summarise

MB = 10**6


class Synthetic:
    def __init__(self, machine="m1", run=None, **settings):
        self.settings = Settings(**{"trials": 3, **settings})
        self.id = run or uuid.uuid4().hex
        self._random = random.Random(0)
        self._columns = {}
        self.records = [
            r.Header(
                harness="0.1.0",
                run=self.id,
                started="2026-01-02T03:04:05Z",
                command="harness run matrix.yaml",
                matrix="models: [net]\n",
                settings=self.settings,
                fingerprint={},
            )
        ]
        self.machine(machine)

    def machine(self, id, **fields):
        """Add a machine, on which the next cells run."""
        self._machine = id
        usual = {
            "name": id, "cpu": "Example CPU", "cores": 4, "usable_cpus": 8, "gpus": [],
            "memory_bytes": 16_000 * MB, "os": "Linux 6.1", "python": "3.12.1",
        }  # fmt: skip
        self.records.append(r.MachineRecord(machine=r.Machine(id=id, **{**usual, **fields})))

    def workload(self, model="net", batch_size=1, **fields):
        """Call this before a column's first cell, to set any field of its WorkloadRecord."""
        x = r.InputInfo(name="x", dtype="float32", shape=[batch_size or 1, 8], origin="normal")
        usual = {
            "identity": model, "source": "onnx", "weights": "from the file",
            "inputs": [x], "groups": [r.GroupInfo(dims={}, items=batch_size or 1)],
            "reference": "ort-cpu",
        }  # fmt: skip
        column = {"machine": self._machine, "model": model, "batch_size": batch_size}
        self.records.append(r.WorkloadRecord(**column, **{**usual, **fields}))
        self._columns[self._machine, model, batch_size] = self.records[-1]

    def plan(self, target, model="net", batch_size=1, **spec):
        runtime, _, rest = target.partition("-")
        usual = {"runtime": runtime, "device": rest.split("-")[0] or "cpu", "version": "1.0"}
        key = {"machine": self._machine, "model": model, "batch_size": batch_size, "target": target}
        self.records.append(r.Planned(**key, spec=r.TargetInfo(**{**usual, **spec})))
        return key

    def stop(self, target, status, reason, model="net", batch_size=1, spec=None, **failure):
        key = self.plan(target, model, batch_size, **(spec or {}))
        failure = r.Failure(status=status, reason=reason, **failure)
        self.records.append(r.Stopped(**key, failure=failure))

    def cell(self, target, ms, model="net", batch_size=1, spec=None, solo=False, **fields):
        """`ms` may hold None for a round that the cell missed. `fields` override each Trial's."""
        if (self._machine, model, batch_size) not in self._columns:
            self.workload(model, batch_size)
        groups = len(self._columns[self._machine, model, batch_size].groups)
        key = self.plan(target, model, batch_size, **(spec or {}))
        info = self.records[-1].spec
        if not isinstance(ms, list):
            rounds = 3 if self.settings.trials == "auto" else self.settings.trials
            ms = [ms * self._random.uniform(0.998, 1.002) for _ in range(rounds)]
        for number, figure in enumerate(ms):
            if figure is None:
                continue
            alone = solo or info.concurrency
            samples = [round(figure * 1e6)] * self.settings.runs * groups
            usual = {
                "id": uuid.uuid4().hex, "round": number, "pid": 1000 + len(self.records),
                "block": None if alone else f"{self.id}-{model}-{batch_size}-{number}",
                "samples_ns": samples, "execute_ns": [sample * 9 // 10 for sample in samples],
                "requests_per_s": info.concurrency and 1000 * info.concurrency / figure,
                "phases_ms": {"import": 200, "load": 50, "prepare": 30, "first_run": figure},
                "cold_start_ms": 300 + figure, "rss_bytes": rss(150), "other_load": 0.02,
                "check": r.Check(error=1e-6, cosine=1.0, tolerance=1e-3),
                "actual": r.Actual(
                    device=info.device, precision=info.precision, threads=4, host=info.host,
                    version=info.version,
                ),
            }  # fmt: skip
            self.records.append(r.Trial(**key, **{**usual, **fields}))

    def results(self):
        return summarise(self.records)

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        with Journal(folder) as journal:
            journal.append(*self.records)
        return folder


def rss(peak_mb, baseline_mb=50):
    phases = {"baseline": baseline_mb, "load": peak_mb - 30, "prepare": peak_mb - 20}
    return {
        name: mb * MB for name, mb in {**phases, "execute": peak_mb - 10, "peak": peak_mb}.items()
    }


def example():
    """A run with one of everything that an output must show."""
    run = Synthetic()
    for batch in (1, 4):
        run.cell(
            "torch-cpu",
            [batch * ms for ms in (81, 95, 88)],
            batch_size=batch,
            rss_bytes=rss(600, 400),
        )
        run.cell(
            "ort-cpu",
            [batch * ms for ms in (40, 47, 43)],
            batch_size=batch,
            combined=["prepare", "io"],
            execute_ns=None,
        )
        run.cell(
            "openvino-cpu", [batch * ms for ms in (41, 47.1, 45)], batch_size=batch, other_load=1.5
        )
        run.cell(
            "openvino-cpu-int8", 20 * batch, batch_size=batch, spec={"precision": "int8"},
            check=r.Check(error=0.4, cosine=0.92, top1_agreement=0.5, mismatch="error 0.4 > 0.2"),
        )  # fmt: skip
        run.stop(
            "ort-cuda",
            "unavailable",
            "no GPU was found",
            batch_size=batch,
            remedy="install a driver",
        )
    run.stop("torch-cpu", "skipped", "excluded", batch_size=128)
    run.stop("ort-cpu", "crashed", "SIGSEGV", batch_size=128, phase="load", log="logs/ort.log")
    run.plan("openvino-cpu", batch_size=128)
    groups = [r.GroupInfo(dims={"length": 16}, weight=3), r.GroupInfo(dims={"length": 128})]
    run.workload("encoder", groups=groups)
    run.cell("ort-cpu", 5, "encoder", samples_ns=[2 * MB, 10 * MB] * 20, execute_ns=None)
    run.cell("openvino-cpu", 6, "encoder")
    for target, ms in (("ort-cpu-c2", 9), ("openvino-cpu-c2", 7)):
        run.cell(target, ms, "encoder", spec={"concurrency": 2})
    run.workload("softmax", source="op", flops=5 * MB, moved_bytes=8 * MB)
    run.cell("ort-cpu", 0.4, "softmax")
    run.cell("torch-cpu", 0.402, "softmax")
    return run
