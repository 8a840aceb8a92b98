"""Rebuild the job of a stored cell, so that it can be run elsewhere exactly as it was measured."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import BadInputError
from harness.matrix.reading import load_saved_matrix
from harness.orchestrator.preparing.describe import describe_model
from harness.orchestrator.preparing.exporter import Exporter
from harness.orchestrator.preparing.prepare import identity_of, prepare_column
from harness.orchestrator.work import job_for
from harness.results import journal
from harness.results.records import Header, Planned, Workload
from harness.system.cache import Cache
from harness.system.progress import Progress
from harness.system.stopped import StoppedError


@dataclass(frozen=True)
class Deliverable:
    job: dict[str, Any]  # as a trial gets it, with absolute paths
    model_files: list[Path]  # the user's own, which the job's model may read


def model_for(
    folder: Path, model: str, batch_size: int | None, target: str, progress: Progress | None = None
) -> Deliverable:
    """The model comes from the cache, or is exported again from the saved matrix."""
    header, planned, workload = _stored(folder, model, batch_size, target)
    matrix = load_saved_matrix(header.matrix, folder, model)
    progress = progress or Progress()
    exporter = Exporter(Cache(progress), progress, matrix.settings.timeout)
    # Probing may have turned one target of the matrix into several, named by their index.
    names = (target, target.replace(f":{planned.spec.device.partition(':')[2]}", "", 1))
    asked = next(each for name in names for each in matrix.targets if each.label == name)
    precision = asked.precision or ("auto" if planned.spec.precision == "auto" else "fp32")
    settled = asked.model_copy(update={"device": planned.spec.device, "precision": precision})
    try:
        described = describe_model(matrix, matrix.models[0], exporter)
        if identity_of(exporter, described, matrix.settings.seed) != workload.identity:
            raise BadInputError(f"{model} has changed since it was measured; run the matrix again")
        prepared = prepare_column(
            exporter, matrix.settings, described, batch_size, [settled], with_reference=False
        )
        for error in prepared.stopped.values():
            raise error
    except StoppedError as error:
        raise BadInputError(f"cannot make {model} for {target} on this machine: {error}") from None
    job = job_for(prepared.work.cells[0], prepared.work.groups, matrix.settings)
    return Deliverable(job, [described.folder / file for file in described.description.files])


def _stored(
    folder: Path, model: str, batch_size: int | None, target: str
) -> tuple[Header, Planned, Workload]:
    header = planned = None
    for record in journal.read(folder):
        if isinstance(record, Header):
            header, planned = record, None
        elif isinstance(record, Planned) and record.key[1:] == (model, batch_size, target):
            planned = record
        elif (
            isinstance(record, Workload)
            and (record.model, record.batch_size) == (model, batch_size)
            and header
            and planned
        ):
            return header, planned, record
    raise BadInputError(f"{folder}: holds no measurement of {model} on {target}")
