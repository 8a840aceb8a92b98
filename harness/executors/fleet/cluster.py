"""Connect to a Dask cluster, and call its machines."""

import logging
import pickle
import pkgutil
import queue
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from distributed import Client, KilledWorker
from distributed.comm import CommClosedError

from harness import __version__
from harness.engine.rounds import Emit
from harness.errors import BadInputError
from harness.executors.fleet import agent
from harness.executors.fleet.agent import TOPIC, Link
from harness.results.records import Machine
from harness.system.processes.background import started
from harness.system.progress import Progress

Answer = TypeVar("Answer")

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 10  # for a first sign of life
_SILENT_SECONDS = 60  # after which a silent scheduler, or a frozen or paused worker, counts as lost
_WORKER_SECONDS = 3  # a worker that was started just now gets this long to appear
_HEARTBEAT_SECONDS = 1


class RemoteError(Exception):
    """A machine did not finish a step. The message is written to follow the machine's name."""


class _Client(Client):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do nothing: Dask's version stalls and prints a traceback if it never connected."""


@dataclass
class Cluster:
    client: Any
    progress: Progress
    stopping: threading.Event = field(default_factory=threading.Event)
    inboxes: dict[str, queue.SimpleQueue[Any]] = field(default_factory=dict)  # by task

    def deliver(self, event: tuple[float, dict[str, Any]]) -> None:
        if inbox := self.inboxes.get(event[1]["key"]):
            inbox.put(pickle.loads(event[1]["message"]))

    def members(self) -> list["Member"]:
        """List the machines, each once, however many workers it has."""
        with suppress(TimeoutError):
            self.client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        version = pkgutil.resolve_name, "harness:__version__"  # any Python can run this
        try:
            replies = _within(
                _ANSWER_SECONDS, partial(self.client.run, *version, on_error="return")
            )
        except TimeoutError:
            raise BadInputError("a worker of the fleet does not answer; restart it") from None
        if not replies:
            raise BadInputError(
                "the fleet has no workers; start one on each machine with `dask worker ADDRESS`"
            )
        try:
            scheduler = self.client.run_on_scheduler(*version)  # it unpickles our tasks
        except ImportError:
            scheduler = None
        worker_versions = {
            f"the worker at {address}": versions for address, versions in replies.items()
        }
        problems = [
            f"{who} has {f'harness {versions}' if isinstance(versions, str) else 'no harness'}, "
            f"and this is harness {__version__}; install the same version there"
            for who, versions in {"the scheduler": scheduler, **worker_versions}.items()
            if versions != __version__
        ]
        if problems:
            raise BadInputError(*problems)
        members: dict[str, Member] = {}
        described = self.client.run(agent.identify, workers=list(replies))
        for address, (worker, machine) in sorted(described.items()):
            members.setdefault(machine.id, Member(self, machine)).workers.append((address, worker))
        return sorted(members.values(), key=lambda member: member.machine.name)


@dataclass
class Member:
    """Represents one machine, which runs one task at a time on its first worker."""

    cluster: Cluster
    machine: Machine
    workers: list[tuple[str, str]] = field(default_factory=list)  # address and id

    def call(
        self,
        step: Callable[[Link], Answer],
        emit: Emit = lambda outcomes: None,
    ) -> Answer:
        """Wait for a step, passing on its progress and its outcomes as they come."""
        cluster, (address, worker) = self.cluster, self.workers[0]
        key = f"harness-{uuid.uuid4().hex}"
        inbox = cluster.inboxes[key] = queue.SimpleQueue()
        task = partial(agent.perform, step, worker, key)
        with self._reaching():
            future = cluster.client.submit(task, key=key, workers=[address])
            future.add_done_callback(lambda _: inbox.put(None))
        try:
            received = 0
            while message := self._next(inbox, address):
                if "line" in message:
                    show = cluster.progress.notice if message["lasting"] else cluster.progress.stage
                    show(f"{self.machine.name}: {message['line']}")
                elif message["number"] == received:
                    emit(message["outcomes"])
                    received += 1
            with self._reaching():
                answer: Answer
                answer, sent = future.result(timeout=_SILENT_SECONDS)
            for outcomes in sent[received:]:
                emit(outcomes)
            return answer
        finally:
            del cluster.inboxes[key]
            future.release()  # which cancels it, if it still runs

    def _next(self, inbox: queue.SimpleQueue[Any], address: str) -> Any:
        """Wait for the task's next message, or return None once the task has ended."""
        last_running = time.monotonic()
        while not self.cluster.stopping.is_set():
            with suppress(queue.Empty):
                return inbox.get(timeout=_HEARTBEAT_SECONDS)
            with self._reaching():
                ask = partial(self.cluster.client.run_on_scheduler, agent.health, address)
                health = _within(_SILENT_SECONDS, ask)
            if health is None:  # Dask would wait for ever for it to come back
                raise self._lost()
            silent, paused = health
            last_running = last_running if paused else time.monotonic()
            if silent > _SILENT_SECONDS:
                raise self._lost(f", which was silent for {_SILENT_SECONDS} s")
            if time.monotonic() - last_running > _SILENT_SECONDS:
                raise self._lost(f", which its --memory-limit kept paused for {_SILENT_SECONDS} s")
        raise CancelledError

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the task raised, or Dask on its behalf
            unreachable = isinstance(error, CancelledError | CommClosedError | TimeoutError)
            if unreachable or self.cluster.client.status != "running":
                self.workers.clear()
                raise RemoteError("was lost with the scheduler") from error
            if isinstance(error, agent.AbandonedError | KilledWorker):
                raise self._lost() from error
            del self.workers[0]
            raise RemoteError(f"failed with {type(error).__name__}: {error}") from error

    def _lost(self, how: str = "") -> RemoteError:
        del self.workers[0]
        return RemoteError(f"lost its Dask worker{how}")


@contextmanager
def connected(address: str, progress: Progress) -> Iterator[Cluster]:
    """Connect to a scheduler. TLS and similar settings come from Dask's configuration."""
    # We say what went wrong ourselves, in one line.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if not address.strip():
        raise BadInputError("--scheduler takes an address, such as tcp://HOST:8786")
    try:
        with warnings.catch_warnings(action="ignore"):  # of other versions of NumPy and the like
            connect = partial(_Client, address, timeout=_CONNECT_SECONDS, set_as_default=False)
            client = _within(_ANSWER_SECONDS, connect)
    except Exception as error:  # Dask has many ways to say so
        cause = " ".join(str(error.__cause__ or error).split())[-160:]
        raise BadInputError(
            f"no Dask scheduler answers at {address} ({cause}); "
            "give the address that `dask scheduler` printed, and for tls:// the certificates"
        ) from None
    try:
        cluster = Cluster(client, progress)
        client.subscribe_topic(TOPIC, cluster.deliver)
        yield cluster
    finally:
        with suppress(OSError):
            client.close(timeout=_CONNECT_SECONDS)


def _within(seconds: float, call: Callable[[], Answer]) -> Answer:
    """Call with a time limit, since Dask waits for ever on a connected but silent peer."""
    answer, _ = started(call)
    if not wait([answer], seconds).done:
        raise TimeoutError(f"silent for {seconds:g} s")
    return answer.result()
