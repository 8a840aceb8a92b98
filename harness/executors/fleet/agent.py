"""Run the steps of a local run inside a Dask worker, under that machine's lock."""

import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from distributed import get_worker
from distributed.metrics import time as clock

from harness.build.cells import PreparedColumn
from harness.digests import digest
from harness.engine.probe import Probed, probe
from harness.engine.race import Race, Racer
from harness.engine.rounds import Outcome
from harness.matrix.targets import Target
from harness.report import units
from harness.results.records import Machine
from harness.system.cache import Cache, folder_digests
from harness.system.hardware.machine import describe_machine
from harness.system.lock import machine_reserved
from harness.system.processes import deadline
from harness.system.progress import Progress

Listing = dict[str, str]  # the digests of some files, by their paths within one folder
TOPIC = "harness"  # one for all runs, since a scheduler keeps the last events of every topic

_KIND = "fleet"  # of cache entry


class AbandonedError(Exception):
    """The orchestrator no longer waits for this task."""


class Link:
    """Connects a task to the orchestrator through Dask's events."""

    def __init__(self, key: str) -> None:
        self._worker, self._key = get_worker(), key
        self.progress = Progress(self._show)
        self.cache = Cache(self.progress)
        self.sent: list[list[Outcome]] = []

    def emit(self, outcomes: list[Outcome]) -> None:
        self.sent.append(outcomes)
        self._send(number=len(self.sent) - 1, outcomes=outcomes)

    def _show(self, line: str, lasting: bool) -> None:
        # Dask cannot stop a running task, so the task looks for itself at every step.
        task = self._worker.state.tasks.get(self._key)
        if task is None or task.state == "cancelled":
            raise AbandonedError
        self._send(line=line, lasting=lasting)

    def _send(self, **message: object) -> None:
        self._worker.log_event(TOPIC, {"key": self._key, "message": pickle.dumps(message)})


def identify(dask_worker: Any) -> tuple[str, Machine]:
    cost = units.price(os.environ.get("HARNESS_HOURLY_COST") or None, "HARNESS_HOURLY_COST")
    return dask_worker.id, describe_machine(os.environ.get("HARNESS_MACHINE_NAME") or None, cost)


def health(address: str, dask_scheduler: Any) -> tuple[float, bool] | None:
    """Return a worker's seconds of silence and whether it is paused, or None if it is gone."""
    worker = dask_scheduler.workers.get(address)
    return worker and (clock() - worker.last_seen, worker.status.name == "paused")


def perform(step: Callable[[Link], Any], worker: str, key: str) -> tuple[Any, list[list[Outcome]]]:
    """Run a step, and return its answer and all that it emitted, since events may arrive late."""
    if get_worker().id != worker:  # restarted at the same address: its trials would be made twice
        raise AbandonedError
    link = Link(key)
    with machine_reserved(link.progress):
        return step(link), link.sent


def survey(targets: list[Target], link: Link) -> list[Probed]:
    return probe(targets, link.cache, link.progress)


def race(
    session: str, bare: Race, columns: list[dict[str, Any]], seconds: float, link: Link
) -> bool:
    """Race the columns, whose paths lead into this machine's cache. False if the time ran out."""
    race = replace(bare, columns=list(map(PreparedColumn.model_validate, columns)))
    try:
        with deadline.within(seconds):
            _racer(session).run(race, link.cache, link.progress, link.emit)
    except deadline.OutOfTimeError:
        return False
    return True


@lru_cache(maxsize=1)
def _racer(session: str) -> Racer:
    return Racer()


def receive(listing: Listing, parts: list[tuple[str, int, bytes]], link: Link) -> None:
    """Write parts of files. Each part is a file's name, an offset, and the bytes to put there."""
    folder = _inbox(listing, link.cache) / "files"
    for name, offset, data in parts:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("r+b" if offset else "wb") as stream:
            stream.seek(offset)
            stream.write(data)


def folder_of(listing: Listing, link: Link) -> str | None:
    """Return the local folder of these files, or None until all have arrived intact."""
    inbox = _inbox(listing, link.cache)

    def move_in(entry: Path) -> None:
        if folder_digests(inbox) != {f"files/{name}": digest for name, digest in listing.items()}:
            raise LookupError
        (inbox / "files").rename(entry / "files")
        inbox.rmdir()

    try:
        return str(link.cache.entry(_KIND, listing, move_in) / "files")
    except LookupError:
        return None


def _inbox(listing: Listing, cache: Cache) -> Path:
    return cache.root / _KIND / f"{digest(listing)}.incoming"
