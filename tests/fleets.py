"""Real `dask scheduler` and `dask worker` processes on loopback, standing for several machines."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Fleet:
    def __init__(self, folder, protocol="tcp", env=None):
        self.folder, self._protocol, self._env = folder, protocol, env or {}
        self._processes = []

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        file = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        self._wait(self.scheduler, "Scheduler at")
        while not (file.exists() and file.read_text().endswith("}")):
            time.sleep(0.02)
        self.address = json.loads(file.read_text())["address"]
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            self.kill(process)

    def join(self, *machines, nanny=False, env=None):
        """A worker for each name. Workers with one name share a machine: its lock and cache."""
        workers = [
            self._start(
                "worker", self.address, "--nthreads", "2", "--nanny" if nanny else "--no-nanny",
                "--local-directory", self.folder,
                env={
                    "HARNESS_MACHINE_NAME": name,
                    "HARNESS_LOCK": str(self.folder / f"{name}.lock"),
                    "HARNESS_CACHE": str(self.folder / f"{name}-cache"),
                    **(env or {}),
                },
            )
            for name in machines
        ]  # fmt: skip
        for worker in workers:
            self._wait(worker, "Registered to")
        return workers

    def kill(self, process):
        if process.poll() is None:
            children = psutil.Process(process.pid).children()
            process.kill()
            for child in children:  # a nanny's worker
                with suppress(psutil.Error):
                    child.kill()
        process.wait()

    def _start(self, role, *arguments, env=None):
        log = self.folder / f"{role}-{len(self._processes)}.log"
        command = [sys.executable, "-m", "dask", role, *map(str, arguments), *LOOPBACK]
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, "--protocol", self._protocol],
                stdout=file,
                stderr=file,
                cwd=self.folder,
                env={**os.environ, **self._env, **(env or {})},
            )
        process.log = log
        self._processes.append(process)
        return process

    def _wait(self, process, words):
        deadline = time.monotonic() + 180
        while words not in (log := process.log.read_text()):
            if process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"Dask did not start:\n{log}")
            time.sleep(0.05)
