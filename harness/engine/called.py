"""Run a trial whose requests go over HTTP: to the cell's own server, or to a remote one."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import scratch
from harness.build.workers import launchers_for, start_script, start_worker
from harness.deploy.deployment import Deployment, NotDeployableError
from harness.deploy.folder import requests_of, run_check, write_folder
from harness.deploy.script import server_settings
from harness.engine.trial import RunningTrial
from harness.protocol.failures import CellError, UnsupportedError
from harness.protocol.job import Job
from harness.protocol.load import LIMITS, Turn
from harness.quality.records import Check
from harness.results.records import Actual, Trial
from harness.shipped.check import CHECK_FILE
from harness.system.cache import Cache
from harness.system.hardware import gpus
from harness.system.processes.process import OWN_PYTHON, Event, Process
from harness.system.processes.trees import members, memory_of
from harness.system.progress import Progress

_LOOPBACK = "127.0.0.1"
_LONG_QUEUE = 4096  # so that an overload shows as waiting, and not as refusals
_OF_THE_MODEL = ("actual", "check", "bits_per_weight", "output_shapes", "notes")
_ONCE = ("scores", "sketches")  # in a cell's first trial


class RemoteTrial(RunningTrial):
    """Controls the client, which is a worker in our own Python whatever the target's is."""

    def _start(self, round: int, cache: Cache, progress: Progress) -> None:
        target = self.cell.target
        most = target.concurrency if target.load.has_queue else None
        keys = {"url": target.url, "clients": min(2, most or 2), "most_in_flight": most}
        self._start_client(round, self.cell.settings | keys)

    def _start_client(self, round: int, settings: dict[str, Any]) -> None:
        column, is_remote = self.column, not self.cell.target.served
        caller, own = column.workload.caller(column, is_remote)
        if self._checks.of_server:
            own["texts"] = []  # they have been judged
        common = {"environment": {}, "timeout": column.method.timeout / 2, "is_remote": is_remote}
        self.job = column.job(self.cell, round)
        self.job |= {"task": "call", "client": caller, "settings": settings | own | common}
        first = (self._load.measured(column.method).start or 0) * len(column.groups)
        self.job["scenario"] |= {"driver": self._load.calling, "first_counted": first}
        self.process = start_worker(OWN_PYTHON, self.job, self._timeout)
        self.processes.append(self.process)

    def first_run(self) -> None:
        self.process.send("start")
        self.cycle_ns = self.process.wait_for("ready")["cycle_ns"]

    def run(self, turn: Turn) -> None:
        super().run(turn)
        self._rss_trace.clear()

    def finish(self, **shared: Any) -> tuple[Trial, str]:
        result = self._result()
        check = self._checks.of_server.setdefault("check", Check(**result["check"]))
        trial = self._record(
            result,
            check=check,
            actual=Actual(),
            phases_ms={},
            rss_bytes={},
            seconds=round(self.process.worked, 3),
            # A server on this machine would count as another program.
            **shared | {"other_load": None, "power_saving": None},
        )
        return trial, self.process.end()

    def _result(self) -> Event:
        self.process.send("finish")
        return self.process.wait_for("result")


class ServedTrial(RemoteTrial):
    """Also starts the cell's server, which dies with the trial."""

    _server: Process | None = None

    def _start(self, round: int, cache: Cache, progress: Progress) -> None:
        self._python = launchers_for(self.cell.target, cache, progress).trial
        self.column.workload.caller(self.column, is_remote=False)  # which refuses early
        if not self._checks.deployed:
            self._deploy(cache, progress)
        assert self._checks.deployed
        self._folder, self._port = Path(self._checks.deployed.name), _free_port()
        server = server_settings(self.column, self.cell.target)
        batch = server.get("max_batch", 1)
        settings = {
            "url": f"http://{_LOOPBACK}:{self._port}",
            "requests": self._folder / "requests.json",
            "check": self._folder / CHECK_FILE,
            "max_batch": batch,
            "clients": min(2 * server["workers"] * batch, _LONG_QUEUE // 4),
        }
        self._start_client(round, settings)

    def _deploy(self, cache: Cache, progress: Progress) -> None:
        """Check and score the model in an ordinary worker, and write the folder that serves it."""
        column, cell = self.column, self.cell
        alone = cell.target.replace(**dict.fromkeys(("rate", "concurrency", *LIMITS)))
        with RunningTrial(cell.replace(target=alone), self._checks, 0, cache, progress) as trial:
            trial.first_run()
            checked, _ = trial.finish(round=0, block=None)
        task = column.task or column.answering.task
        deployment = Deployment(column, cell, task, checked.check, checked.sketches)
        temporary = TemporaryDirectory(prefix=scratch.prefix("task"))
        folder = Path(temporary.name)
        try:
            write_folder(folder, deployment, copies_model=False)
        except NotDeployableError as error:
            raise UnsupportedError(str(error)) from None
        requests = requests_of(deployment, Job.from_data(folder, column.job(cell)))
        if not (requests or column.workload.uses_decoder):
            raise UnsupportedError("the model has no input for a request to fill")
        (folder / "requests.json").write_text(json.dumps(requests), encoding="ascii")
        if checked.sketches:
            run_check(folder, self._python, column.method.timeout)
        self._checks.of_server = {name: getattr(checked, name) for name in (*_OF_THE_MODEL, *_ONCE)}
        self._checks.deployed = temporary

    def first_run(self) -> None:
        self.process.wait_for("waiting")  # so that the client's imports are no part of cold start
        flags = "--host", _LOOPBACK, "--port", str(self._port), "--max-queue", str(_LONG_QUEUE)
        self._server = start_script(self._python, self._timeout, self._folder / "serve.py", *flags)
        self.processes.append(self._server)
        self.process.send(f"start {self._server.pid}")
        with self._blaming_server():
            self.cycle_ns = self.process.wait_for("ready")["cycle_ns"]
        self._cold_start_ms = (time.perf_counter() - self._server.spawned) * 1e3

    def run(self, turn: Turn) -> None:
        with self._blaming_server():
            super().run(turn)

    def finish(self, **shared: Any) -> tuple[Trial, str]:
        assert self._server
        resident, peak = memory_of(self._server.pid)
        pids = [] if self.on_cpu else [process.pid for process in members(self._server.pid)]
        held = sum(gpus.memory_of(pid) or 0 for pid in pids)
        with self._blaming_server():
            result = self._result()
            if self._server.has_exited:
                raise CellError("the server has ended")
        known = self._checks.of_server
        once = {name: known.pop(name) for name in _ONCE if name in known}
        trial = self._record(
            result,
            **known | once | {"check": known["check"].replace(**result["check"])},
            phases_ms={},
            rss_bytes={"execute": resident, "peak": peak},
            device_memory_bytes=held or None,
            seconds=round(self.process.worked, 3),
            **shared,
        )
        return trial, self._server.end() + self.process.end()

    @contextmanager
    def _blaming_server(self) -> Iterator[None]:
        """Report a server's own failure in place of what the client made of it."""
        try:
            yield
        except CellError as error:
            assert self._server
            if self._server.has_exited:
                self._server.phase = error.phase or "execute"
                self._server.wait_for("ended")
            error.log = self._server.end() + error.log
            raise


def _free_port() -> int:
    with socket.socket() as free:
        free.bind((_LOOPBACK, 0))
        return int(free.getsockname()[1])
