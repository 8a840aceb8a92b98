"""The orchestrator's end of the protocol: one worker or exporter process, from spawn to death."""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, Self, cast

from harness import scratch
from harness.protocol.failures import CellError, ExternalError, InvalidError
from harness.registry import runtimes
from harness.results.records import Status
from harness.system import disks
from harness.system.processes import deadline, signals
from harness.system.processes.containment import SPAWN_OPTIONS, Container

Event = dict[str, Any]

BOOT = Path(__file__).parents[2] / "worker" / "boot.py"
_ENVIRONMENT = {"DOTNET_CLI_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# FastAPI would report a deployment's requests to any collector that our environment names.
_ENVIRONMENT |= {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}
# For untimed work that overlaps: OpenMP threads that spin make two processes many times slower.
SHARING_CPUS = {"OMP_WAIT_POLICY": "PASSIVE"}
# These limit only some runtimes, and Dask sets several. `threads` applies to all.
# With the last, a deployment's server would refuse our own client.
_DROPPED = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_",
    "NVIDIA_TF32_OVERRIDE", "LIT_SERVER_API_KEY",
)  # fmt: skip
_LOG_BYTES = 128 * 1024  # kept from each end of a log
_MAX_EVENT_BYTES = 16 * 2**20
# On Windows a wait cannot be interrupted, so it is cut up for Ctrl-C to get through.
_MAX_WAIT = 0.5 if sys.platform == "win32" else threading.TIMEOUT_MAX
_ENDED_FROM_OUTSIDE = (-9, -15)  # SIGKILL and SIGTERM
_WINDOWS_CRASHES = {0xC0000005: "an access violation", 0xC0000409: "a fail-fast abort"}


@dataclass(frozen=True)
class Launcher:
    """How to start a worker."""

    command: tuple[str, ...]  # the job's folder follows
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    after: tuple[str, ...] = ()  # arguments that follow the job's folder
    package_sources: Mapping[str, str] = field(default_factory=dict, hash=False)  # as in TargetInfo

    def with_environment(self, variables: Mapping[str, str]) -> "Launcher":
        return replace(self, environment={**self.environment, **variables})


# -P, not -I: our own runtimes may lie in the user's site-packages or on PYTHONPATH.
OWN_PYTHON = Launcher((sys.executable, "-P", "-X", "utf8", str(BOOT)))


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Return a child's environment, with the variables of every runtime it may import."""
    dropped, ours = set(_DROPPED), dict(_ENVIRONMENT)
    for runtime in runtimes().values():
        dropped.update(runtime.ignored_variables)
        ours |= runtime.environment
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return {**inherited, **ours, **extra}


class Process:
    """A child process. Its failures are raised as a CellError with the phase and the log."""

    def __init__(self, launcher: Launcher, job: Mapping[str, Any], timeout: float) -> None:
        self.phase = "start"
        self.suspended = False
        self.thread = threading.current_thread()
        self.writes_to: Path | None = None  # a folder of the cache, besides its own
        self.worked = 0.0  # seconds that we have waited for it
        self.timeout = timeout
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._head, self._tail, self._log_bytes = b"", b"", 0
        self._oom_kills = _oom_kills()
        self._keep = os.environ.get("HARNESS_KEEP_JOBS")
        self.folder = self._write(job)
        try:
            with ExitStack() as undo:
                undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
                self._start(launcher, undo)
                undo.pop_all()
        except OSError as error:
            reason = f"cannot start {Path(launcher.command[0]).name}: {error.strerror}"
            raise ExternalError(reason, phase=self.phase) from error
        except (RuntimeError, MemoryError) as error:
            reason = "there is too little memory to start a thread"
            remedy = "free some, or raise the limit on memory or processes"
            raise ExternalError(
                reason, status="out_of_memory", phase=self.phase, remedy=remedy
            ) from error
        signals.children.add(self)

    def _write(self, job: Mapping[str, Any]) -> Path:
        try:
            if self._keep:
                Path(self._keep).mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=scratch.prefix("job"), dir=self._keep)).absolute()
            (folder / "job.json").write_text(json.dumps(job, default=str), encoding="ascii")
        except OSError as error:
            raise disks.disk_error(error, None, self.phase) from error
        return folder

    def _start(self, launcher: Launcher, undo: ExitStack) -> None:
        self.spawned = time.perf_counter()
        self._popen = subprocess.Popen(
            [*launcher.command, str(self.folder), *launcher.after],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=child_environment(launcher.environment),
            **SPAWN_OPTIONS,
        )
        undo.callback(self._popen.kill)
        self.pid = self._popen.pid  # until it reports its own: Windows venvs start a launcher
        self._container = Container(self.pid)
        undo.callback(self._container.release)
        self._readers = [_start_thread(self._read_events), _start_thread(self._read_log)]
        self._watcher = _start_thread(self._watch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def has_exited(self) -> bool:
        return self._popen.returncode is not None

    def send(self, command: str) -> None:
        assert self._popen.stdin
        with suppress(OSError):  # it has died, which `wait_for` reports
            os.write(self._popen.stdin.fileno(), f"{command}\n".encode())

    def ask(self, command: str, event: str) -> Event:
        """Send a command, which gets the whole timeout, and wait for its answer."""
        self.worked = 0
        self.send(command)
        return self.wait_for(event)

    def go_on(self, job: Mapping[str, Any]) -> None:
        """Give an idle exporter or reference its next job, with the whole timeout."""
        self.worked, self.thread = 0, threading.current_thread()
        with suppress(OSError):  # it then fails on the missing file, and the disk is blamed
            (self.folder / "job.json").unlink()
            (self.folder / "job.json").write_text(json.dumps(job, default=str), encoding="ascii")
        self.send("next")

    def kill(self) -> None:
        """Kill the process from any thread. The waiting thread then sees it exit."""
        self._container.kill()

    def wait_for(self, name: str) -> Event:
        while (event := self._next_event())["event"] != name:
            match event["event"]:
                case "started":
                    self.pid = event["pid"]
                case "phase":
                    self.phase = event["name"]
                case "error" if event["status"] == "invalid":
                    raise InvalidError(event["reason"], *event["key"])
                case "error":
                    raise self.stopped(event["status"], event["reason"], event.get("remedy"))
                case "exited":
                    raise self.stopped(*self._cause_of_death())
        return event

    def suspend(self) -> None:
        if not self.suspended:
            self.suspended = True
            self._container.suspend(self.pid)

    def resume(self) -> None:
        if self.suspended:
            self._container.resume(self.pid)
            self.suspended = False

    def stopped(self, status: Status, reason: str, remedy: str | None = None) -> CellError:
        from_outside = self._popen.returncode in _ENDED_FROM_OUTSIDE
        log = self.end()
        if status in ("failed", "crashed") and (
            full := disks.blame(reason, self.writes_to, self.phase, log)
        ):
            return full
        kind = ExternalError if from_outside else CellError
        return kind(reason, remedy, status=status, phase=self.phase, log=log)

    def end(self) -> str:
        """Kill the process and all that it started, and return its log."""
        if self in signals.children:
            self._container.kill()
            self._watcher.join()
            self._container.release()
            signals.children.discard(self)
            assert self._popen.stdin
            self._popen.stdin.close()
        dropped = self._log_bytes - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        # Some runtimes on Windows log in UTF-16.
        return (self._head + gap + self._tail).replace(b"\0", b"").decode(errors="replace")

    def close(self) -> None:
        self.end()
        if not self._keep:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _next_event(self) -> Event:
        while deadline.left():
            start, pauses, event = time.perf_counter(), signals.pauses(), None
            with suppress(queue.Empty):
                left = max(0.0, self.timeout - self.worked)
                event = self._events.get(timeout=min(left, deadline.left(), _MAX_WAIT))
            if signals.pauses() == pauses:
                self.worked += time.perf_counter() - start
            if event:
                return event
            if self.worked >= self.timeout:
                reason = f"still not finished after {self.timeout:g} s"
                raise self.stopped("timeout", reason, "raise `timeout` if it is only slow")
        raise deadline.OutOfTimeError

    def _cause_of_death(self) -> tuple[Status, str]:
        code = self._popen.returncode
        if code == -9 and _oom_kills() > self._oom_kills:
            return "out_of_memory", "the system ran out of memory and killed the process"
        if code < 0:
            known = -code in list(signal.Signals)
            name = signal.Signals(-code).name if known else f"signal {-code}"
            return "crashed", f"the process was ended by {name}"
        if code in _WINDOWS_CRASHES:
            return "crashed", f"the process was ended by {_WINDOWS_CRASHES[code]}"
        last_line = "".join(f": {line[:200]}" for line in self.end().strip().splitlines()[-1:])
        return "crashed", f"the process exited with code {code}{last_line}"

    def _read_events(self) -> None:
        with cast(BufferedReader, self._popen.stdout) as stream:
            while line := stream.readline(_MAX_EVENT_BYTES):
                if line.startswith(b'{"event"'):
                    with suppress(ValueError):
                        self._events.put(json.loads(line))
                        continue
                if line.strip():
                    self._log(line)

    def _read_log(self) -> None:
        with cast(BufferedReader, self._popen.stderr) as stream:
            while chunk := stream.read1():
                self._log(chunk)

    def _log(self, chunk: bytes) -> None:
        self._log_bytes += len(chunk)
        room = _LOG_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-_LOG_BYTES:]

    def _watch(self) -> None:
        self._popen.wait()
        self._container.kill()  # a child left behind would hold the pipes open
        for reader in self._readers:
            reader.join(timeout=2)
        self._events.put({"event": "exited"})


def _start_thread(work: Any) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _oom_kills() -> int:
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0
